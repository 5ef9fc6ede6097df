"""The formats beyond those of oracle.py, stated again in PyTorch. Vectors lie along the last axis, tokens before it."""

import re
from functools import cache

import gguf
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


def in_groups(rule, x, group):
    return rule(x.unflatten(-1, (-1, group))).flatten(-2)


def largest(x):
    return x.abs().amax(-1, True)


def nearest(x, levels):
    """Halfway goes up."""
    return levels[torch.bucketize(x.contiguous(), (levels[1:] + levels[:-1]) / 2, right=True)]


def away(x):
    return (x.abs() + 0.5).floor() * x.sign()


def cast(x, dtype=torch.float8_e4m3fn):
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()


def by_gguf(x, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    return torch.tensor(gguf.dequantize(gguf.quantize(x.contiguous().numpy(), kind), kind))


def ggml_levels(x, levels, refit):
    scale = x.gather(-1, x.abs().argmax(-1, True)) / levels[0]
    codes = nearest(x * (1 / scale), levels)
    if refit:
        overlap, energy = (sum((x * x * codes * factor).split(1, -1)) for factor in (x, codes))
        scale = overlap / energy
    return codes * half(scale)


def offset(x, bits):
    low = x.amin(-1, True)
    step = (x.amax(-1, True) - low) / (2**bits - 1)
    return ((x - low) / step + 0.5).floor() * half(step) + half(low)


def symmetric(x, bits):
    scale = largest(x) / (2 ** (bits - 1) - 1)
    return (x / scale).round() * scale


def per_head(x, top, rounding):
    scale = (largest(x) / top).clamp(min=1e-6)
    return rounding(x * (1 / scale)) * scale


def midpoints(x, bits):
    cells = (x / largest(x) + 1).mul(2 ** (bits - 1)).floor().clamp(0, 2**bits - 1)
    return ((2 * cells + 1) / 2**bits - 1) * half(largest(x))


def mxfp4(x):
    scale = (largest(x) / 6).clamp(min=1e-10).log2().ceil().exp2()
    return nearest(x.abs() / scale, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])) * x.sign() * scale


def vllm_int4(x):
    signs = 2 * torch.full(x.shape[-1:], 0.5).bernoulli(generator=torch.Generator().manual_seed(0x9E3779B9)) - 1
    y = rotate(x * signs)
    scale = (y.amax(-1, True) - y.amin(-1, True)) / 15
    zero = away(-y.amin(-1, True) / scale).clamp(0, 15)
    return rotate((away(y / scale + zero).clamp(0, 15) - zero) * scale) * signs


@cache
def lloyd_levels(bits):
    """As vLLM solves for them: 200 steps from even levels, each cell's mean by 200 trapezoids."""
    levels = 7 * (torch.arange(2**bits).double() + 0.5) / 2**bits - 3.5
    for _ in range(200):
        edges = torch.cat([torch.tensor([-10.5]), (levels[1:] + levels[:-1]) / 2, torch.tensor([10.5])])
        points = torch.lerp(edges[:-1, None], edges[1:, None], torch.linspace(0, 1, 201).double())
        density = (-(points**2) / 2).exp()
        levels = torch.trapezoid(points * density) / torch.trapezoid(density)
    return ((levels - levels.flip(0)) / 2).float()


def lloyd(x, bits):
    length = x.norm(dim=-1, keepdim=True)
    codes = nearest(x / length * x.shape[-1] ** 0.5, lloyd_levels(bits))
    return codes / codes.norm(dim=-1, keepdim=True) * half(length)


def kivi_keys(x, bits, start):
    """The first token has position `start`."""
    groups = x.tensor_split(list(range(32 - start % 32, x.shape[-2], 32)), -2)
    return torch.cat([oracle.minmax(group.mT, bits).mT for group in groups], -2)


IQ4_LEVELS = torch.tensor(gguf.quants.IQ4_NL.kvalues).float()
RULES = {
    r"(q[45]_[01]|q8_0)": by_gguf,
    r"f32": lambda x: x,
    r"e4m3": cast,
    r"e5m2": lambda x: cast(x, torch.float8_e5m2),
    r"s(\d)_g(\d+)": searched,
    r"int(\d)_g(\d+)": lambda x, bits, n: in_groups(lambda g: symmetric(g, bits), x, n),
    r"mid(\d)_g(\d+)": lambda x, bits, n: in_groups(lambda g: midpoints(g, bits), x, n),
    r"kivi(\d)": lambda x, bits: in_groups(lambda g: oracle.minmax(g, bits), x, 32),
    r"q6_0": lambda x: in_groups(lambda g: ggml_levels(g, torch.arange(-32.0, 32), False), x, 32),
    r"q4_0_refit": lambda x: in_groups(lambda g: ggml_levels(g, torch.arange(-8.0, 8), True), x, 32),
    r"iq4_nl": lambda x: in_groups(lambda g: ggml_levels(g, IQ4_LEVELS, True), x, 32),
    r"q(\d)_1_head": offset,
    r"int8_head": lambda x: per_head(x, 127, away),
    r"fp8_head": lambda x: per_head(x, 448, cast),
    r"int4_head": vllm_int4,
    r"lloyd(\d)": lloyd,
    r"mxfp4_g(\d+)": lambda x, n: in_groups(mxfp4, x, n),
}


def split_rotation(name):
    """The name without its suffix, and its rotation as a function."""
    plain, suffix, block = re.fullmatch(r"(.*?)(_rot(\d*)|_norot|)", name).groups()
    return plain, (lambda x: rotate(x, int(block or 0))) if suffix.startswith("_rot") else lambda x: x


def fit(x, name):
    """The scales of a format for all of x, or None if it needs none."""
    name, turn = split_rotation(name)
    if name == "fp8":
        return turn(x).abs().max()[None] / 448
    return fit_dictionary(turn(x), int(name[1])) if name in ("d5", "d6") else None


def unrotated_round_trip(x, name, scales, keys, start):
    if name in ("d5", "d6"):
        return best_of(x.unflatten(-1, (-1, 32)), scales, 3)
    if name == "fp8":
        return cast(x / scales) * scales
    if name.startswith("kivi") and keys:
        return kivi_keys(x, int(name[-1]), start)
    for pattern, rule in RULES.items():
        if match := re.fullmatch(pattern, name):
            return rule(x, *(int(part) if part.isdigit() else part for part in match.groups()))
    return oracle.round_trip(x, name)


def round_trip(x, name, scales=None, keys=True, start=0):
    name, turn = split_rotation(name)
    return turn(unrotated_round_trip(turn(x), name, scales, keys, start))


def cache_of(names, sinks=0, scales=None, layers=None):
    """For oracle.scores. `names` has the keys' and the values' format; `scales` is dictionaries.safetensors."""

    def stored(x, layer, side):
        name = names[side].removesuffix("_norot") if layers is None or layer in layers else "ref"
        near = x if name == "ref" else half(x)
        own = (scales or {}).get(f"{name}.layers.{layer}.{'kv'[side]}")
        return torch.cat([near[:, :, :sinks], round_trip(x[:, :, sinks:], name, own, side == 0, sinks)], 2), near

    return stored
