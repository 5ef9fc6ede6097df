"""The same work as kvcal's commands, done the straightforward fast way in transformers: SDPA, and mostly one pass."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, DynamicCache


def q4_g32_rot(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    groups = (x.float() @ rotation).unflatten(-1, (-1, 32))
    scale = (groups.gather(-1, groups.abs().argmax(-1, True)) / -8).half().float()
    return (((groups / scale).round().clamp(-8, 7) * scale).flatten(-2) @ rotation).to(x.dtype)


def cut_windows(tokenizer: Any, text: str, context: int, spans: int) -> torch.Tensor:
    return torch.tensor(tokenizer(text, verbose=False).input_ids[: spans * 2 * context]).view(spans, 1, -1)


def evaluate(model: Any, tokenizer: Any, text: str, context: int, spans: int) -> dict[str, float]:
    size = getattr(model.config, "head_dim", model.config.hidden_size // model.config.num_attention_heads)
    rotation = torch.tensor([[(-1) ** (i & j).bit_count() / size**0.5 for j in range(size)] for i in range(size)])
    exact = AttentionInterface()["sdpa"]

    def quantized(module: Any, query: Any, key: Any, value: Any, *rest: Any, **named: Any) -> Any:
        return exact(module, query, q4_g32_rot(key, rotation), q4_g32_rot(value, rotation), *rest, **named)

    AttentionInterface.register("quantized", quantized)
    kl = nll = 0.0
    for window in cut_windows(tokenizer, text, context, spans):
        arms = []
        for attention in ("sdpa", "quantized"):
            model.set_attn_implementation(attention)
            logits = model(window[:, :-1], use_cache=False, logits_to_keep=context - 1).logits[0]
            arms.append(logits.float().log_softmax(-1))
        kl += (arms[0].exp() * (arms[0] - arms[1])).sum(-1).mean().item() / spans
        nll -= arms[0].gather(1, window[0, context + 1 :, None]).mean().item() / spans
    return {"mean_kl": kl, "ppl": math.exp(nll)}


def capture(model: Any, tokenizer: Any, text: str, context: int, spans: int) -> dict[str, float]:
    """Forwards and backwards for the activations' gradients, with the loss on the scored positions only."""
    model.requires_grad_(False)
    for window in cut_windows(tokenizer, text, context, spans):
        embedded = model.get_input_embeddings()(window[:, :-1]).requires_grad_()
        logits = model(inputs_embeds=embedded, use_cache=False, logits_to_keep=context - 1).logits[0]
        log_p = logits.float().log_softmax(-1)
        drawn = torch.searchsorted(log_p.detach().exp().cumsum(-1), torch.rand(len(log_p), 1))
        log_p.gather(1, drawn.clamp(max=log_p.shape[1] - 1)).sum().backward()
    return {}


def smoke(model: Any, tokenizer: Any, text: str, context: int, spans: int) -> dict[str, float]:
    """Eight arms, each filling a cache in steps of 1,024 tokens and scoring 512 in steps of 256. None is quantized."""
    length, nll = context + 513, 0.0
    for window in torch.tensor(tokenizer(text, verbose=False).input_ids[: spans * length]).view(spans, 1, -1):
        reference = None
        for _ in range(8):
            cache = DynamicCache(config=model.config)
            for step in window[:, :context].split(1024, 1):
                model(step, past_key_values=cache, logits_to_keep=1)
            steps = [model(step, past_key_values=cache).logits[0] for step in window[:, context:-1].split(256, 1)]
            log_p = torch.cat(steps).float().log_softmax(-1)
            reference = log_p if reference is None else reference
            (reference.exp() * (reference - log_p)).sum(-1).mean().item()
        nll -= log_p.gather(1, window[0, context + 1 :, None]).mean().item() / spans
    return {"ppl": math.exp(nll)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["evaluate", "capture", "smoke"])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("dtype", choices=["bfloat16", "float32"])
    parser.add_argument("context", type=int)
    parser.add_argument("spans", type=int)
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    started = time.perf_counter()
    work = {"evaluate": evaluate, "capture": capture, "smoke": smoke}[arguments.work]
    with torch.inference_mode(work is not capture):
        figures = work(model, tokenizer, arguments.text.read_text("utf-8"), arguments.context, arguments.spans)
    print(json.dumps(figures | {"seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
