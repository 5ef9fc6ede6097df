"""include/kvcal.h, for torch's tensors."""

import ctypes
import os
import weakref
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

BAD_INPUT = 2


class LayerShape(ctypes.Structure):
    _fields_ = [
        (name, c_int)
        for name in ("head_size", "key_width", "value_width", "query_width", "out_width", "window", "latent")
    ]

    @property
    def widths(self) -> tuple[int, int]:
        return self.key_width, self.value_width


# The result, then the arguments.
SIGNATURES: dict[str, list[type | None]] = {
    "kvcal_error": [c_char_p],
    "kvcal_load_plugin": [c_int, c_char_p],
    "kvcal_arm_open": [c_int, POINTER(c_void_p), c_char_p, c_char_p],
    "kvcal_arm_close": [None, c_void_p],
    "kvcal_arm_layer": [c_int, c_void_p, c_int, POINTER(LayerShape)],
    "kvcal_cache_open": [c_int, POINTER(c_void_p), c_void_p, c_int64],
    "kvcal_cache_copy": [c_int, POINTER(c_void_p), c_void_p],
    "kvcal_cache_close": [None, c_void_p],
    "kvcal_cache_bytes": [c_int64, c_void_p],
    "kvcal_append": [c_int, c_void_p, c_int, c_void_p, c_void_p, c_int64],
    "kvcal_read": [c_int, c_void_p, c_int, c_void_p, c_void_p, c_int64],
}


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(os.environ.get("KVCAL_LIBRARY") or str(Path(__file__).with_name("libkvcal.so")))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def check(status: int) -> None:
    if status:
        raise (ValueError if status == BAD_INPUT else RuntimeError)(os.fsdecode(library().kvcal_error()))


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Runs a plug-in's code, after which arms can have its formats."""
    check(library().kvcal_load_plugin(os.fsencode(path)))


class Arm:
    def __init__(self, config_json: str, name: str) -> None:
        self.handle = c_void_p()
        check(library().kvcal_arm_open(byref(self.handle), config_json.encode(), os.fsencode(name)))
        weakref.finalize(self, library().kvcal_arm_close, self.handle)

    def __deepcopy__(self, memo: object) -> "Arm":
        return self

    def layer(self, layer: int) -> LayerShape:
        shape = LayerShape()
        check(library().kvcal_arm_layer(self.handle, layer, byref(shape)))
        return shape


class Sequence:
    """One sequence's cache: an empty one, or a copy. Tensors are [token, width]."""

    def __init__(self, arm: Arm, original: "Sequence | None" = None) -> None:
        self.arm, self.handle = arm, c_void_p()
        if original:
            check(library().kvcal_cache_copy(byref(self.handle), original.handle))
        else:
            check(library().kvcal_cache_open(byref(self.handle), arm.handle, 0))
        weakref.finalize(self, library().kvcal_cache_close, self.handle)

    def __deepcopy__(self, memo: object) -> "Sequence":
        return Sequence(self.arm, self)

    @property
    def nbytes(self) -> int:
        return int(library().kvcal_cache_bytes(self.handle))

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        shape, tokens = self.arm.layer(layer), len(keys)
        if (keys.shape, values.shape) != ((tokens, shape.key_width), (tokens, shape.value_width)):
            raise ValueError(
                f"layer {layer} has {shape.key_width} keys and {shape.value_width} values a token by its configuration,"
                f" but the model gives {keys.shape[-1]} and {values.shape[-1]}"
            )
        keys, values = (side.to("cpu", torch.float32).contiguous() for side in (keys, values))
        check(library().kvcal_append(self.handle, layer, keys.data_ptr(), values.data_ptr(), tokens))

    def read(self, layer: int, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        widths = self.arm.layer(layer).widths
        keys, values = (torch.empty(tokens, width, dtype=torch.float32, device="cpu") for width in widths)
        check(library().kvcal_read(self.handle, layer, keys.data_ptr(), values.data_ptr(), tokens))
        return keys, values
