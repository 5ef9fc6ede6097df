"""The gradient method and the fitted formats, stated again with PyTorch's autograd and numpy."""

from functools import cache

import numpy as np
import oracle
import torch
from safetensors.torch import load_file

MASK = 2**64 - 1
DRAWS_PROBE = 1


def random_key(key, number):
    z = (key + (number + 1) * 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
    return z ^ z >> 31


def probe_signs(window, positions, vocabulary):
    key = random_key(random_key(0, DRAWS_PROBE), window)
    rows = np.array([random_key(key, position) % 2**32 for position in range(positions)], np.uint32)
    x = np.arange(vocabulary, dtype=np.uint32) * np.uint32(0x9E3779B1) ^ rows[:, None]
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return torch.tensor(1.0 - 2 * (x >> 31))


def capture(model, ids, window, context, recent):
    """Cached vectors, and gradients through the far reads and all; each [cached layer, head, side, row, value]."""
    copies = {}

    def stored(x, layer, side):
        far, near = copies.setdefault((layer, side), (x.clone(), x.clone()))
        far.retain_grad()
        near.retain_grad()
        return far, near

    logits = oracle.logits_with_cache(model, ids[:-1], stored, recent).double()
    p = logits.detach().softmax(-1)
    roots = p.sqrt() * probe_signs(window, *p.shape)
    direction = roots - p * roots.sum(-1, keepdim=True)
    ((direction * logits)[context:].sum() / (len(p) - context) ** 0.5).backward()

    def gather(pick):
        return oracle.by_cell({place: pick(*pair)[0] for place, pair in copies.items()})

    return gather(lambda far, _: far.detach()), gather(lambda far, _: far.grad), gather(lambda a, b: a.grad + b.grad)


@cache
def trellis_signs(rows, size):
    keys = [[random_key(position, i - i % 32) >> i % 32 for i in range(size)] for position in range(rows)]
    return torch.tensor([[-1.0 if key & 1 else 1.0 for key in row] for row in keys])


def trellis(y, bits):
    """A search over all levels by their true squared error, for rows of at most 64 values."""
    signs = trellis_signs(*y.shape)
    y = (y * signs).double()
    unit = (y / y.square().mean(-1, True).sqrt()).numpy()
    u = (torch.arange(2 ** (bits + 1)) + 0.5) / 2**bits - 1
    levels = (1.62 * u / (1 - (0.94 - 0.75 / bits if bits > 1 else 0) * u**2).sqrt()).numpy()
    branches = np.arange(8)  # the last three, with the newest in bit 0
    subsets = levels.reshape(-1, 4).T
    nearest = np.stack([own[np.searchsorted((own[1:] + own[:-1]) / 2, unit.T)] for own in subsets], -1)
    nearest = nearest[..., ((branches ^ branches >> 2) & 1) * 2 + (branches >> 1 & 1)]  # [value, row, branches]
    costs, oldest = np.tile([0, np.inf, np.inf, np.inf], (len(y), 1)), []
    for error in np.square(unit.T[..., None] - nearest):
        totals = costs[:, branches >> 1] + error
        costs = np.minimum(totals[:, :4], totals[:, 4:])
        oldest.append(totals[:, 4:] < totals[:, :4])
    rows, state, z = np.arange(len(y)), costs.argmin(1), np.empty_like(unit)
    for i in reversed(range(len(nearest))):
        taken = state + 4 * oldest[i][rows, state]
        z[:, i], state = nearest[i, rows, taken], taken >> 1
    z = torch.from_numpy(z)
    return (signs * z * oracle.half(y.square().sum(-1, True) / (z * y).sum(-1, True))).float()


def plan_cache(model, folder, plan):
    """What `oracle.logits_with_cache` needs to run a saved plan, read from its files as the manual describes them."""
    tables = load_file(folder / "plan.safetensors")
    formats = {entry["layer"]: entry for entry in plan["layers"]}

    def turned(x, layer, sign):
        if model.config.model_type == "deepseek_v2":
            turns = model.base_model.rotary_emb(x, torch.arange(len(x))[None])[0]
            return torch.view_as_real(torch.complex(x[:, ::2], x[:, 1::2]) * turns**sign).flatten(1)
        kind = [model.config.layer_types[layer]] if model.config.model_type == "gemma3_text" else []
        cos, sin = (t[0] for t in model.base_model.rotary_emb(x, torch.arange(len(x))[None], *kind))
        size, squared_amplitude = cos.shape[-1], cos[0, 0] ** 2
        a, b = x[:, :size].chunk(2, -1)
        rotary = x[:, :size] * cos + sign * torch.cat([-b, a], -1) * sin
        return torch.cat([rotary / (squared_amplitude if sign < 0 else 1), x[:, size:]], -1)

    def of_head(x, layer, side, head):
        name = formats[layer]["kv"[side]][head]
        if not name.startswith("fit"):
            return oracle.round_trip(x, name), oracle.half(x)
        parts = ("centre", "forward", "inverse")
        centre, forward, inverse = (tables[f"layers.{layer}.{'kv'[side]}.{head}.{part}"] for part in parts)
        turns = side == 0 and not name.endswith("_post")
        y = ((turned(x, layer, -1) if turns else x) - centre) @ forward.T
        read = [coded @ inverse.T + centre for coded in (trellis(y, int(name[3])), oracle.half(y))]
        return [turned(copy, layer, 1) if turns else copy for copy in read]

    def stored(x, layer, side):
        heads = [of_head(x[0, head], layer, side, head) for head in range(x.shape[1])]
        far, near = (torch.stack(copies)[None] for copies in zip(*heads, strict=True))
        return torch.cat([near[:, :, : plan["sinks"]], far[:, :, plan["sinks"] :]], 2), near

    return stored
