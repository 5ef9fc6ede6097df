"""The sequences of a batch. transformers counts slots, padding included; a sequence holds only its real tokens."""

import copy
from typing import Any

import torch

from kvcal.library import Arm, Sequence


class Batch:
    def __init__(self, arm: Arm) -> None:
        self.arm = arm
        self.sequences: list[Sequence] = []
        self.is_real = torch.zeros(0, 0, dtype=torch.bool, device="cpu")  # [sequence, slot]

    def expect(self, inputs: dict[str, Any], past: int) -> None:
        """Takes note of the padding in a forward pass's arguments, and refuses what the cache would get wrong."""
        if any(value is not None for name, value in inputs.items() if name.startswith("pixel_values")):
            raise ValueError("kvcal.Cache takes only text")
        tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        rows, slots = len(tokens), past + tokens.shape[1]
        if past and rows != len(self.sequences):
            raise ValueError(f"the cache holds {len(self.sequences)} sequences, but the batch has {rows}")

        mask = inputs.get("attention_mask")
        if mask is None:
            mask = torch.ones(rows, slots, device="cpu")
        if getattr(mask, "shape", None) != (rows, slots):
            raise ValueError(f"kvcal.Cache needs an attention_mask of shape [{rows}, {slots}], or none")
        is_real = mask.cpu() != 0
        if past and not torch.equal(is_real[:, :past], self.is_real[:, :past]):
            raise ValueError("attention_mask must start with the mask of the tokens that the cache holds")

        # Sinks, and keys that are stored before RoPE, depend on a token's position.
        positions = inputs.get("position_ids")
        positions = torch.arange(past, slots, device="cpu") if positions is None else positions.cpu()
        if ((positions != is_real.cumsum(-1)[:, past:] - 1) & is_real[:, past:]).any():
            raise ValueError(
                "kvcal.Cache needs each sequence's positions to count its real tokens from 0;"
                " with padding, pass position_ids=attention_mask.cumsum(-1) - 1 for the new tokens, as generate does"
            )
        self.is_real = is_real
        if not past:
            self.sequences = [Sequence(self.arm) for _ in range(rows)]

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Both are [sequence, slot, width], for the last slots."""
        for row, is_real in enumerate(self.is_real[:, -keys.shape[1] :]):
            self.sequences[row].append(layer, keys[row, is_real], values[row, is_real])

    def read(self, layer: int, first: int, end: int) -> list[torch.Tensor]:
        """Keys and values [sequence, slot, width] up to the last slot that was appended, with zeros for padding."""
        shape, slots = self.arm.layer(layer), self.is_real[:, first:end]
        sides = [slots.new_zeros(*slots.shape, width, dtype=torch.float32) for width in shape.widths]
        for row, is_real in enumerate(slots):
            for side, held in zip(sides, self.sequences[row].read(layer, int(is_real.sum())), strict=True):
                side[row, is_real] = held
        return sides

    def select(self, rows: torch.Tensor) -> None:
        chosen: list[Sequence] = []
        for row in rows.tolist():
            sequence = self.sequences[row]
            chosen.append(copy.deepcopy(sequence) if sequence in chosen else sequence)
        self.sequences, self.is_real = chosen, self.is_real[rows.cpu()]
