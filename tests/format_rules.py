"""The formats beyond those of oracle.py, stated again in PyTorch. Vectors lie along the last axis, tokens before it."""

import re

import oracle
import torch
from oracle import half


def rotate(x, block=None):
    size = x.shape[-1]
    block = min(block or size, size & -size)
    return (x.unflatten(-1, (-1, block)) @ oracle.hadamard(block)).flatten(-2)


def best_of(groups, scales, bits):
    """For each group, the first of `scales` (one, or one a group) with the least squared error."""
    least, best = torch.full_like(groups[..., :1], torch.inf), torch.zeros_like(groups)
    for scale in scales:
        stored = (groups / scale).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scale
        error = (stored - groups).square().sum(-1, True)
        best, least = torch.where(error < least, stored, best), torch.fmin(error, least)
    return best.flatten(-2)


def searched(x, bits, group):
    groups = x.unflatten(-1, (-1, group))
    magnitudes = [half(groups.abs().amax(-1, True) / (2 ** (bits - 1) + step * bits / 32)) for step in range(-16, 16)]
    return best_of(groups, [-m for m in magnitudes] + magnitudes[::-1], bits)


def fit_dictionary(x, index_bits):
    scales = half(x.reshape(-1, 32).abs().amax(1) / 4)
    logs, count = scales[scales > 0].log().double(), 2 ** (index_bits - 1)
    centres = logs.quantile((torch.arange(count).double() + 0.5) / count)
    for _ in range(100):
        nearest = (logs[:, None] - centres).abs().argmin(1)
        members = nearest.bincount(minlength=count)
        centres = torch.where(members > 0, nearest.bincount(logs, count) / members, centres)
    magnitudes = half(centres.sort().values.float().exp())
    return torch.cat([-magnitudes.flip(0), magnitudes])


def split_rotation(name):
    """The name without its suffix, and its rotation as a function."""
    plain, suffix, block = re.fullmatch(r"(.*?)(_rot(\d*)|_norot|)", name).groups()
    return plain, (lambda x: rotate(x, int(block or 0))) if suffix.startswith("_rot") else lambda x: x


def fit(x, name):
    """The scales of a format for all of x, or None if it needs none."""
    name, turn = split_rotation(name)
    return fit_dictionary(turn(x), int(name[1])) if name in ("d5", "d6") else None


def round_trip(x, name, scales=None):
    name, turn = split_rotation(name)
    numbers = [int(number) for number in re.findall(r"\d+", name)]
    if name in ("d5", "d6"):
        return turn(best_of(turn(x).unflatten(-1, (-1, 32)), scales, 3))
    if re.fullmatch(r"s\d_g\d+", name):
        return turn(searched(turn(x), *numbers))
    return turn(oracle.round_trip(turn(x), name))
