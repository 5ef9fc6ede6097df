"""kvcal's packed KV cache for transformers: `model.generate(..., past_key_values=kvcal.Cache(model, "plan:DIR"))`."""

from kvcal.cache import Cache
from kvcal.library import load_plugin

__all__ = ["Cache", "load_plugin"]
