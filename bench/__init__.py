"""Times kvcal's commands beside their peers. docs/performance.md has the method."""
