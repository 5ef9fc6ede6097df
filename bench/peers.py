"""kvcal's work, done the straightforward fast way in transformers: peers.py WORK JOB_AS_JSON REPORT_FILE

The report has the seconds of the work, which leave out imports and loading the model.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, LlamaConfig


@dataclass
class Job:
    model: str
    text: str
    scratch: str
    dtype: str
    out: str = ""
    context: int = 0
    spans: int = 1
    steps: int = 0
    backward: bool = False
    seconds: float = 0

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started

    def load(self, **settings: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype, **settings).requires_grad_(False)

    def tokenizer(self) -> Any:
        return Tokenizer.from_file(f"{self.model}/tokenizer.json")

    def read(self) -> str:
        return Path(self.text).read_text("utf-8")

    def windows(self, length: int) -> torch.Tensor:
        """[span, 1, token]. As in kvcal, a BOS replaces each window's first token."""
        tokenizer = self.tokenizer()
        windows = torch.tensor(tokenizer.encode(self.read()).ids[: self.spans * length]).view(self.spans, 1, length)
        if added := tokenizer.encode("").ids:
            windows[..., 0] = added[0]
        return windows


WORKS: dict[str, Callable[[Job], str | None]] = {}


def work(function: Callable[[Job], str | None]) -> Callable[[Job], str | None]:
    WORKS[function.__name__] = function
    return function


def log_probabilities(model: Any, scored: int, *ids: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
    return model(*ids, **inputs, use_cache=False, logits_to_keep=scored).logits.float().log_softmax(-1)


def mean_kl(reference: torch.Tensor, log_p: torch.Tensor) -> float:
    return float((reference.exp() * (reference - log_p)).sum(-1).mean())


@work
def peak(job: Job) -> str:
    def rate(size: int, dtype: torch.dtype) -> float:
        matrix, job.seconds = torch.randn(size, size, dtype=dtype), 0
        with job.timed():
            torch.nn.functional.linear(matrix, matrix)
        return 2 * size**3 / job.seconds / 1e9

    return str(max(rate(size, getattr(torch, job.dtype)) for size in [1024, 2048] * 20))


@work
def save_random_model(job: Job) -> None:
    """Shallow and narrow, so that long contexts are affordable."""
    tokenizer = job.tokenizer()
    shape = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        **shape,
        num_hidden_layers=8,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(job.out)
    tokenizer.save(f"{job.out}/tokenizer.json")


def q4_g32_rot(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    groups = (x.float() @ rotation).unflatten(-1, (-1, 32))
    scale = (groups.gather(-1, groups.abs().argmax(-1, True)) / -8).half().float()
    return (((groups / scale).round().clamp(-8, 7) * scale).flatten(-2) @ rotation).to(x.dtype)


@work
def evaluate(job: Job) -> str:
    model, windows, exact = job.load(), job.windows(2 * job.context), AttentionInterface()["sdpa"]
    size = getattr(model.config, "head_dim", model.config.hidden_size // model.config.num_attention_heads)
    rotation = torch.tensor([[(-1) ** (i & j).bit_count() / size**0.5 for j in range(size)] for i in range(size)])

    def quantized(module: Any, query: Any, key: Any, value: Any, *rest: Any, **named: Any) -> Any:
        return exact(module, query, q4_g32_rot(key, rotation), q4_g32_rot(value, rotation), *rest, **named)

    AttentionInterface.register("quantized", quantized)
    kl = nll = 0.0
    with job.timed():
        for window in windows:
            arms = []
            for attention in ("sdpa", "quantized"):
                model.set_attn_implementation(attention)
                arms.append(log_probabilities(model, job.context - 1, window[:, :-1]))
            kl += mean_kl(*arms) / job.spans
            nll -= float(arms[0].gather(2, window[:, job.context + 1 :, None]).mean()) / job.spans
    return f"perplexity {math.exp(nll):.2f}, KL {kl:.3g}"


@work
def passes(job: Job) -> None:
    model, windows = job.load(), job.windows(job.context)
    with job.timed():
        for window in windows:
            log_probabilities(model, 1, window)


@work
def capture(job: Job) -> None:
    """Only activations get gradients, and nothing is sampled or priced."""
    model, windows = job.load(), job.windows(2 * job.context - 1)
    with job.timed(), torch.enable_grad():
        for window in windows:
            embedded = model.get_input_embeddings()(window).requires_grad_()
            log_p = log_probabilities(model, job.context - 1, inputs_embeds=embedded)[0]
            drawn = torch.searchsorted(log_p.detach().exp().cumsum(-1), torch.rand(len(log_p), 1))
            log_p.gather(1, drawn.clamp(max=log_p.shape[1] - 1)).sum().backward()


def minmax_errors(cache: Any, bits: int) -> torch.Tensor:
    """[head] of one layer: the mean squared error of its keys plus that of its values."""
    x = torch.cat([cache.keys, cache.values]).float()
    low = x.amin(-1, True)
    step = (x.amax(-1, True) - low).clamp(min=1e-8) / (2**bits - 1)
    return (((x - low) / step).round() * step + low - x).square().mean((2, 3)).sum(0)


def sweep_rows(job: Job) -> list[torch.Tensor]:
    lines = [line for line in job.read().splitlines(True) if len(line.strip()) > 200][:32]
    return [torch.tensor([row.ids[:512]]) for row in job.tokenizer().encode_batch(lines) if len(row.ids) >= 32]


@work
def sweep(job: Job) -> str:
    model, rows = job.load().base_model, sweep_rows(job)
    with job.timed():
        caches = (model(row, use_cache=True).past_key_values.layers for row in rows)
        errors = [torch.stack([minmax_errors(at, bits) for at in cache for bits in (2, 4, 8)]) for cache in caches]
    return f"first error {torch.stack(errors).mean(0)[0, 0]:.3g}"


@work
def sweep_by_heads(job: Job) -> str:
    """A script that runs the whole model on every row for each layer, head and width. Two of those are timed."""
    model, rows, timed = job.load(), sweep_rows(job), (2, 4)
    with job.timed():
        for bits in timed:
            for row in rows:
                minmax_errors(model(row, use_cache=True).past_key_values.layers[0], bits)
    count = 3 * model.config.num_hidden_layers * model.config.num_key_value_heads
    job.seconds *= count / len(timed)
    return f"scaled from {len(timed)} of {count}"


@work
def decode(job: Job) -> None:
    model = job.load()
    state = model(job.windows(job.context)[0], logits_to_keep=1)
    with job.timed():
        for _ in range(job.steps):
            state = model(state.logits.argmax(-1), past_key_values=state.past_key_values)


@work
def tokenize(job: Job) -> str:
    with job.timed():
        (encoding,) = job.tokenizer().encode_batch_fast([job.read()])
    return f"{len(encoding)} tokens"


@work
def eight_arms(job: Job) -> None:
    """Each fills a cache in steps of 1,024 tokens and scores 512 in steps of 256. None is quantized."""
    model, (window,), reference = job.load(), job.windows(job.context + 512), None
    with job.timed():
        for _ in range(8):
            cache = DynamicCache(config=model.config)
            for step in window[:, : job.context].split(1024, 1):
                model(step, past_key_values=cache, logits_to_keep=1)
            steps = [model(step, past_key_values=cache).logits for step in window[:, job.context :].split(256, 1)]
            log_p = torch.cat(steps, 1).float().log_softmax(-1)
            reference = log_p if reference is None else reference
            mean_kl(reference, log_p)


@work
def extract(job: Job) -> str:
    model, (window,), file = job.load(attn_implementation="eager"), job.windows(job.context), Path(job.scratch, "a.npz")
    with job.timed():
        outputs = model(window, output_attentions=True, output_router_logits=True, use_cache=False)
        np.savez_compressed(file, *(matrix.half().numpy() for matrix in outputs.attentions + outputs.router_logits))
    return f"{file.stat().st_size >> 20} MiB"


def rounded(weight: torch.Tensor, name: str) -> torch.Tensor:
    highest_code = {"Q8_0": 127, "int4_g32": 7}.get(name)
    if not highest_code:
        return weight.half().float() if name == "F16" else weight
    blocks = weight.view(-1, 32)
    step = (blocks.abs().amax(1, keepdim=True) / highest_code).clamp(min=1e-8)
    return ((blocks / step).round() * step).view_as(weight)


def sample(model: Any, ids: torch.Tensor, count: int, sampling: dict[str, Any]) -> None:
    cache = None
    for _ in range(count):
        output = model(ids, past_key_values=cache, logits_to_keep=1)
        likeliest = output.logits[0, -1].topk(sampling["top_k"])
        ids = likeliest.indices[(likeliest.values / sampling["temperature"]).softmax(-1).multinomial(1)][None]
        cache = output.past_key_values


@work
def weights(job: Job) -> None:
    """The windows, prompts and numbers of tokens are those of kvcal's folder `out`."""
    model, tokenizer, summary = job.load(), job.tokenizer(), json.loads(Path(job.out, "summary.json").read_text())
    with h5py.File(Path(job.out, "results.h5")) as file:
        windows = torch.from_numpy(file["scores/tokens"][()]).long()
    originals, reference = {weight: weight.data for weight in model.parameters() if weight.ndim == 2}, None
    with job.timed():
        for arm in summary["arms"]:
            for weight, original in originals.items():
                weight.data = rounded(original, arm["arm"])
            log_p = log_probabilities(model, arm["scored"], windows[:, :-1])
            reference = log_p if reference is None else reference
            mean_kl(reference, log_p)
            for entry in summary["generations"] + summary["checks"]:
                ids = torch.tensor([tokenizer.encode(entry["prompt"]).ids])
                sample(model, ids, entry["outputs"][arm["arm"]]["tokens"], summary["sampling"])


@work
def delta_rule(job: Job) -> None:
    """At Qwen3.5-4B's shape, in f32, without the convolution and the gated norm that kvcal's op includes."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    vectors = [torch.randn(1, job.context, heads, 128) for heads in (16, 16, 32)]
    log_decays, strengths = -0.1 * torch.rand(1, job.context, 32), torch.rand(1, job.context, 32)
    inputs = [tensor.requires_grad_(job.backward) for tensor in (*vectors, log_decays, strengths)]
    for _ in range(2):  # the first warms up
        job.seconds = 0
        with job.timed(), torch.enable_grad():
            reads, _ = torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)
            if job.backward:
                torch.autograd.grad(reads, inputs, reads.detach())


if __name__ == "__main__":
    name, arguments, report = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    given = Job(**json.loads(arguments))
    result = WORKS[name](given)
    Path(report).write_text(json.dumps({"work": given.seconds, "result": result or ""}))
