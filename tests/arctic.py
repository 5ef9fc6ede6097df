"""Snowflake's Arctic, which transformers lacks: Llama with the layer that its published model code describes. Importing
this registers the family, with the published names of its tensors."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


class Mlp(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.w2 = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class Experts(nn.Module):
    """Every expert runs on every token, and those that were not chosen weigh nothing."""

    def __init__(self, config):
        super().__init__()
        self.chosen, count = config.num_experts_per_tok, config.num_local_experts
        self.gate = nn.Linear(config.hidden_size, count, bias=False)
        self.experts = nn.ModuleList(Mlp(config.hidden_size, config.intermediate_size) for _ in range(count))

    def forward(self, x):
        self.logits = self.gate(x)
        scores = self.logits.softmax(-1)
        weights = scores * (scores >= scores.topk(self.chosen).values[..., -1:])
        if self.chosen > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        return (torch.stack([expert(x) for expert in self.experts], -1) * weights[..., None, :]).sum(-1)


class Layer(nn.Module):
    def __init__(self, config, llama):
        super().__init__()
        self.self_attn, self.input_layernorm = llama.self_attn, llama.input_layernorm
        self.post_attention_layernorm = llama.post_attention_layernorm
        self.residual_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.residual_mlp = Mlp(config.hidden_size, config.hidden_size)
        self.block_sparse_moe = Experts(config)

    def forward(self, x, **more):
        attended = x + self.self_attn(self.input_layernorm(x), **more)[0]
        dense = attended + self.residual_mlp(self.residual_layernorm(attended))
        return dense + self.block_sparse_moe(self.post_attention_layernorm(x))


class ArcticConfig(LlamaConfig):
    model_type = "arctic"


class ArcticForCausalLM(LlamaForCausalLM):
    config_class = ArcticConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers = nn.ModuleList(Layer(config, layer) for layer in self.model.layers)

    def forward(self, *inputs, output_router_logits=False, **more):
        outputs = super().forward(*inputs, **more)
        if output_router_logits:
            outputs.router_logits = [layer.block_sparse_moe.logits[0] for layer in self.model.layers]
        return outputs


AutoConfig.register("arctic", ArcticConfig)
AutoModelForCausalLM.register(ArcticConfig, ArcticForCausalLM)
