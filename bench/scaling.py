"""A model, not a measurement: the seconds of two jobs on Llama-3-8B over 1 to 64 GPUs.

Task times are those measured on one H100 (docs/performance.md). Message sizes follow from the model's shape, by the
rules that run.log confirms on small models. The rates of the disk and the network are assumed.
"""

import argparse
from math import ceil

LOAD_AND_FLOOR_SECONDS = 1.4
CAPTURE_WINDOW_SECONDS = 1.9 / 4
PRICE_CELL_SECONDS = 11.4 / 512
SCORE_ARM_SECONDS = 1.1 / (4 * 4)
LONG_ARM_SECONDS = 1.66

CELLS, HEAD_SIZE = 512, 128
WEIGHT_BYTES = 2 * 8.03e9
SAMPLE_BYTES = CELLS * (32 * HEAD_SIZE + 1) * (24 + 2 * HEAD_SIZE * 4)
TABLE_BYTES = CELLS * 2 * HEAD_SIZE * (2 * HEAD_SIZE + 1) * 4

WINDOWS, CALIBRATE_ARMS = 64, 4
LONG_SPANS, LONG_ARMS = 64, 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", type=float, default=2, help="GB/s at which rank 0 reads the checkpoint")
    parser.add_argument("--network", type=float, default=10, help="GB/s of a broadcast")
    parser.add_argument("--exchange", type=float, default=1, help="GB/s at which samples are sent and merged")
    rates = parser.parse_args()

    def start_up(gpus: int) -> float:
        return float(LOAD_AND_FLOOR_SECONDS + WEIGHT_BYTES / 1e9 * (1 / rates.disk + (gpus > 1) / rates.network))

    def messages(gpus: int) -> float:
        return float((SAMPLE_BYTES / rates.exchange + TABLE_BYTES / rates.network) / 1e9 * (gpus - 1) / gpus)

    def tasks(gpus: int) -> float:
        return (
            ceil(WINDOWS / gpus) * CAPTURE_WINDOW_SECONDS
            + ceil(CELLS / gpus) * PRICE_CELL_SECONDS
            + ceil(WINDOWS * CALIBRATE_ARMS / gpus) * SCORE_ARM_SECONDS
        )

    def calibrate(gpus: int) -> float:
        return start_up(gpus) + tasks(gpus) + messages(gpus)

    def evaluate(gpus: int) -> float:
        return start_up(gpus) + ceil(LONG_SPANS * LONG_ARMS / gpus) * LONG_ARM_SECONDS

    print("| GPUs | Start-up | Tasks | Messages | `calibrate` | Speed-up | `evaluate` | Speed-up |")
    print("|---" * 8 + "|")
    for gpus in (1, 2, 8, 16, 32, 64):
        figures = [start_up(gpus), tasks(gpus), messages(gpus)]
        for job in (calibrate, evaluate):
            figures += [job(gpus), job(1) / job(gpus)]
        print(f"| {gpus} | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |")


if __name__ == "__main__":
    main()
