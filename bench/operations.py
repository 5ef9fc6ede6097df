"""The floating-point operations in matrix products and attention that some work cannot do without."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Shape:
    layers: int
    query_width: int
    layer_weights: int  # that one token meets
    cache_weights: int  # those of them that make keys and values
    head_weights: int

    @staticmethod
    def of(model: Path) -> "Shape":
        config = json.loads((model / "config.json").read_text())
        width, heads = config["hidden_size"], config["num_attention_heads"]
        size = config.get("head_dim") or width // heads
        cache = 2 * width * size * config.get("num_key_value_heads", heads)
        products = (2 if config["model_type"] == "gpt_neox" else 3) * config.get("num_experts_per_tok", 1)
        layer = cache + 2 * width * heads * size + products * width * config["intermediate_size"]
        return Shape(config["num_hidden_layers"], heads * size, layer, cache, width * config["vocab_size"])

    def attention(self, tokens: int) -> int:
        return 2 * self.query_width * tokens**2

    def forward(self, tokens: int, scored: int) -> int:
        """The last layer needs only keys and values of the tokens that are not scored."""
        unscored = tokens - scored
        spared = 2 * unscored * (self.layer_weights - self.cache_weights) + self.attention(unscored)
        layer = 2 * tokens * self.layer_weights + self.attention(tokens)
        return self.layers * layer - spared + 2 * scored * self.head_weights

    def capture(self, tokens: int, scored: int) -> int:
        """Going back, attention computes its scores again and has four more products."""
        return 2 * self.forward(tokens, scored) + self.layers * self.attention(tokens) * 3 // 2
