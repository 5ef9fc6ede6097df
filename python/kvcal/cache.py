"""The classes that transformers sees."""

import inspect
import json
import weakref
from typing import Any

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin

from kvcal.batch import Batch
from kvcal.library import Arm


class PackedLayer(CacheLayerMixin):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self, batch: Batch, number: int) -> None:
        super().__init__()
        shape = batch.arm.layer(number)
        self.batch, self.number, self.slots = batch, number, 0
        self.window: int = shape.window
        self.is_sliding, self.is_latent = bool(shape.window), bool(shape.latent)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The batch has its sequences by now."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, _, count, _ = key_states.shape
        if self.batch.is_real.shape != (rows, self.slots + count):
            raise ValueError("this kvcal.Cache was made for another model")
        if key_states.requires_grad or value_states.requires_grad:
            raise ValueError("no gradient passes through kvcal.Cache; use torch.no_grad()")
        # transformers gives a latent first, and kvcal holds it on the values' side.
        order = -1 if self.is_latent else 1
        new = [key_states, value_states][::order]
        _, first = self.get_mask_sizes(count)

        def append() -> None:
            self.batch.append(self.number, *(side.transpose(1, 2).flatten(2) for side in new))
            self.slots += count

        def read() -> list[torch.Tensor]:
            held = self.batch.read(self.number, first, self.slots)
            return [
                side.to(like).unflatten(2, (like.shape[1], like.shape[3])).transpose(1, 2)
                for side, like in zip(held, new, strict=True)
            ]

        if count == 1:
            append()
            sides = read()
        else:
            # All queries get the same tensors, so each cannot have its own recent window. New tokens stay exact.
            sides = [torch.cat(parts, 2) for parts in zip(read(), new, strict=True)]
            append()
        keys, values = sides[::order]
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = max(self.slots - self.window + 1, 0) if self.window else 0
        return self.slots + query_length - first, first

    def get_seq_length(self) -> int:
        return self.slots

    def get_max_length(self) -> int:
        return self.window or -1

    def reset(self) -> None:
        self.slots = 0
        self.batch.sequences = []

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """The cache reorders the batch once for all layers."""


class Cache(transformers.Cache):  # type: ignore[misc]
    """Holds a model's keys and values packed in host memory.

    `arm` is written as for `kvcal-mpi evaluate --arms`: "plan:DIR", "q8_0/q4_0", "q4_g32_rot+sinks4+recent32".
    """

    def __init__(self, model: transformers.PreTrainedModel, arm: str) -> None:
        config = json.loads(model.config.to_json_string(use_diff=False))
        config.pop("quantization_config", None)  # that of the weights, which the cache does not see
        self._batch = Batch(Arm(json.dumps(config), arm))
        layers = transformers.DynamicCache(config=model.config).layers
        for number in range(len(layers)):
            if self._batch.arm.layer(number).key_width:
                layers[number] = PackedLayer(self._batch, number)
        super().__init__(layers=layers)
        if model.base_model not in watched_models:
            model.base_model.register_forward_pre_hook(show_inputs_to_cache, with_kwargs=True)
            watched_models.add(model.base_model)

    @property
    def nbytes(self) -> int:
        """Of the buffers that hold keys and values."""
        return sum(sequence.nbytes for sequence in self._batch.sequences)

    def _expect(self, inputs: dict[str, Any]) -> None:
        past, *others = {layer.slots for layer in self.layers if isinstance(layer, PackedLayer)}
        if others:
            raise ValueError("an earlier forward pass stopped between two layers; call reset()")
        self._batch.expect(inputs, past)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        super().reorder_cache(beam_idx)
        if self._batch.sequences:
            self._batch.select(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._batch.sequences), device="cpu")[indices.cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._batch.sequences), device="cpu").repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise NotImplementedError(
                "kvcal.Cache cannot be cropped: a token that was quantized cannot be recent again"
            )


watched_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def show_inputs_to_cache(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """transformers gives a cache neither the mask nor the positions."""
    for cache in (*args, *kwargs.values()):
        if isinstance(cache, Cache):
            cache._expect(dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs)
