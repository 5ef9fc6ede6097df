"""What kvcal computes, stated again over transformers in fp32."""

import re

import arctic  # noqa: F401
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoModelForCausalLM


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def half(x):
    return x.half().float()


def minmax(x, bits, stored=half):
    low, high = stored(x.amin(-1, True)), stored(x.amax(-1, True))
    step = (high - low).clamp(min=1e-8) / (2**bits - 1)
    return ((x - low) / step).round().clamp(0, 2**bits - 1) * step + low


def absmax(x, bits, group):
    groups, lowest = x.unflatten(-1, (-1, group)), -(2 ** (bits - 1))
    scale = half(groups.gather(-1, groups.abs().argmax(-1, True)) / lowest)
    return ((groups / scale).round().clamp(lowest, -lowest - 1) * scale).flatten(-2)


def hadamard(size):
    block = size & -size
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(block)] for i in range(block)])
    return torch.block_diag(*[signs / block**0.5] * (size // block))


def round_trip(x, name):
    if name.endswith("_rot"):
        rotation = hadamard(x.shape[-1])
        return round_trip(x @ rotation, name.removesuffix("_rot")) @ rotation
    if name in ("ref", "f16", "bf16"):
        return {"ref": x, "f16": half(x), "bf16": x.bfloat16().float()}[name]
    numbers = map(int, re.findall(r"\d+", name))
    return minmax(x, *numbers) if name.startswith("mm") else absmax(x, *numbers)


def read_heads(module, key, value, stored, group):
    return (
        [copy.repeat_interleave(group, 1) for copy in stored(x, module.layer_idx, side)]
        for side, x in enumerate((key, value))
    )


def latent_parts(latent, size):
    return latent[:, 0].unflatten(-1, (-1, size)).transpose(1, 2)


def read_latents(module, rotary_key, latent, stored):
    rotary_keys = stored(rotary_key, module.layer_idx, 0)
    parts = stored(latent_parts(latent, rotary_key.shape[-1]), module.layer_idx, 1)
    latents = (copy.transpose(1, 2).flatten(2)[:, None] for copy in parts)
    return zip(*(type(module).expand_kv(module, *pair) for pair in zip(latents, rotary_keys, strict=True)), strict=True)


def logits_with_cache(model, ids, stored, recent=0):
    """stored(x, layer, side) gives what is read of keys or values [1, head, row, value]: far away, and recently.

    With latent attention, the keys are the rotary key and the values' heads are the latent's parts.
    If `stored` has an attribute `queries`, that function rounds those.
    """

    def read(x, layer, side):
        """A code is made from what the recent window has held."""
        far, near = stored(x, layer, side)
        return stored(near, layer, side)[0] if recent else far, near

    def attention(module, query, key, value, attention_mask, scaling, sliding_window=None, **_):
        query = getattr(stored, "queries", lambda exact: exact)(query)
        if module in latent_modules:
            keys, values = read_latents(module, key, value, read)
        else:
            keys, values = read_heads(module, key, value, read, query.shape[1] // key.shape[1])
        age = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
        near = age < recent
        scores = torch.where(near, query @ keys[1].mT, query @ keys[0].mT) * scaling
        weights = scores.masked_fill((age < 0) | (age >= (sliding_window or len(age))), -torch.inf).softmax(-1)
        return ((weights * near) @ values[1] + (weights * ~near) @ values[0]).transpose(1, 2), None

    latent_modules = [module for module in model.modules() if hasattr(module, "expand_kv")]
    for module in latent_modules:
        module.expand_kv = lambda latent, rotary_key: (rotary_key, latent)
    AttentionInterface.register("oracle", attention)
    model.set_attn_implementation("oracle")
    logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    model.set_attn_implementation("eager")
    for module in latent_modules:
        del module.expand_kv
    return logits


def by_cell(found):
    """From {(layer, side): [head, ...]} to [cached layer, head, side, ...], with NaN for heads that a side lacks."""
    layers = sorted({layer for layer, _ in found})
    return torch.stack([pad_sequence([found[layer, 0], found[layer, 1]], padding_value=torch.nan) for layer in layers])


def cache_of(format_of, sinks=0):
    """format_of(layer, side, head) names a cell's format."""

    def stored(x, layer, side):
        names = [format_of(layer, side, head) for head in range(x.shape[1])]
        far = torch.stack([round_trip(x[:, head], name) for head, name in enumerate(names)], 1)
        near = torch.stack([x[:, head] if name == "ref" else half(x[:, head]) for head, name in enumerate(names)], 1)
        return torch.cat([near[:, :, :sinks], far[:, :, sinks:]], 2), near

    return stored


def kl(reference, other):
    return (reference.exp() * (reference - other)).sum(-1)


def uniform(keys, values=None, sinks=0):
    return cache_of(lambda layer, side, head: (keys, values or keys)[side], sinks)


@torch.no_grad()
def scores(model, windows, context, stored, recent=0):
    """KL, negative log-likelihood and top-1 agreement, each [span, position]."""
    rows = []
    for ids in windows:
        reference = model(torch.tensor([ids[:-1]])).logits[0, context:].double().log_softmax(-1)
        arm = logits_with_cache(model, ids[:-1], stored, recent)[context:].double().log_softmax(-1)
        nll = -arm.gather(1, torch.tensor(ids[context + 1 :])[:, None])[:, 0]
        rows.append(torch.stack([kl(reference, arm), nll, reference.argmax(-1) == arm.argmax(-1)]))
    return torch.stack(rows, 1).numpy()


def windows(ids, count, length, bos=None):
    cut = [ids[i * length : (i + 1) * length] for i in range(count)]
    return cut if bos is None else [[bos, *window[1:]] for window in cut]


def rows(tokenizer, text, count):
    lines = [line for line in re.findall(r".*\n?", text) if len(line.strip()) > 200][:count]
    return [ids for ids in (tokenizer.encode(line).ids[:512] for line in lines) if len(ids) >= 32]


@torch.no_grad()
def head_mse(model, samples):
    """[cached layer, head, side, width] at 2, 4 and 8 bits, with nothing rounded to fp16; samples weigh the same."""

    def errors(x):
        return torch.stack([(x - minmax(x, bits, lambda end: end)).square().mean((1, 2)) for bits in (2, 4, 8)], -1)

    def of_sample(ids):
        found = {}

        def stored(x, layer, side):
            found[layer, side] = errors(x[0])
            return x, x

        logits_with_cache(model, ids, stored)
        return by_cell(found)

    return torch.stack([of_sample(ids) for ids in samples]).double().mean(0).numpy()
