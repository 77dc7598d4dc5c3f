"""A small GPT to experiment on. Edit it, and train it with `stoker train examples/model.py`."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LOGIT_CAP = 15


def norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1)


class Block(nn.Module):
    def __init__(self, config: SimpleNamespace, leak: float) -> None:
        super().__init__()
        self.heads, self.leak = config.heads, leak
        width, mixed = config.width, config.heads * config.head_size
        self.q, self.k, self.v = (nn.Linear(width, mixed, bias=False) for _ in range(3))
        self.out = nn.Linear(mixed, width, bias=False)
        self.up = nn.Linear(width, config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, width, bias=False)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.down.weight)

    def attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)) for part in (self.q, self.k, self.v))
        q, k = norm(rotate(q, cos, sin)), norm(rotate(k, cos, sin))
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        hidden = functional.leaky_relu(hidden, self.leak) if self.leak else hidden.relu()
        return self.down(hidden.square())

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(norm(x), cos, sin)
        return x + self.mlp(norm(x))


class GPT(nn.Module):
    def __init__(self, config: SimpleNamespace, leak: float, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab, config.width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(config, leak) for _ in range(config.layers))
        self.recall = nn.Parameter(torch.full((config.layers,), 0.1))
        self.head = nn.Linear(config.width, config.vocab, bias=False)
        nn.init.normal_(self.head.weight, std=0.001)
        pairs = config.head_size // 2
        angles = torch.arange(config.context)[:, None, None] * 1e4 ** (-torch.arange(pairs) / pairs)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        length = tokens.size(1)
        x = embedded = self.dropout(norm(self.embedding(tokens)))
        for layer, block in enumerate(self.blocks):
            x = block(x + self.recall[layer] * embedded, self.cos[:length], self.sin[:length])
        logits = LOGIT_CAP * torch.tanh(self.head(norm(x)).float() / LOGIT_CAP)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


def build(config: SimpleNamespace, leak: float = 0.0, dropout: float = 0.0) -> GPT:
    """`config` has the model.* keys. Each other argument is a key too, such as module.leak."""
    return GPT(config, leak, dropout)


def groups(model: GPT, recall_lr: float = 0.1) -> list[dict[str, Any]]:
    """Parameters that no group names are trained as a preset's are."""
    return [{"params": [model.recall], "lr": recall_lr, "betas": (0.96, 0.95)}]
