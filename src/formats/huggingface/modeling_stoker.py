"""stoker's decoder, with every option, for Hugging Face transformers. It keeps no KV cache."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

# A config lists these only where they differ.
DEFAULTS = {
    "full_last_layer": True,
    "branch_norm": False,
    "window_rotary_base": 0,
    "qk_gain": False,
    "attention_scale": 0,
    "scaled_embed": False,
}


class StokerConfig(PretrainedConfig):
    """`stoker` holds the model.* settings of the run."""

    model_type = "stoker"

    def __init__(self, stoker: dict[str, Any] | None = None, **others: Any) -> None:
        self.stoker = stoker or {}
        super().__init__(**others)


def rms(x: Tensor, options: SimpleNamespace) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=options.norm_epsilon)


def rotary_frequencies(options: SimpleNamespace, windowed: bool) -> Tensor:
    base, scaling = options.rotary_base, options.rotary_scaling
    if windowed and options.window_rotary_base:
        base, scaling = options.window_rotary_base, "none"
    channels = torch.arange(0, options.head_size, 2, dtype=torch.float64)
    plain: Tensor = base ** (-channels / options.head_size)
    scaled: Tensor = plain / options.rotary_factor
    if scaling == "llama3":
        turns = options.rotary_original_context * plain / (2 * math.pi)
        low, high = options.rotary_low_frequency_factor, options.rotary_high_frequency_factor
        scaled = torch.lerp(scaled, plain, ((turns - low) / (high - low)).clamp(0, 1))
    frequencies = plain if scaling == "none" else scaled
    return -frequencies if options.positions == "rotary_reversed" else frequencies


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Norm(nn.Module):
    def __init__(self, options: SimpleNamespace, of_head: bool = False) -> None:
        super().__init__()
        self.options = options
        self.kind = "rms" if of_head and options.norm != "rms_plus_one" else options.norm
        size = options.head_size if of_head else options.width
        if self.kind != "rms_gainless":
            self.gain = nn.Parameter(torch.full([size], float(self.kind != "rms_plus_one")))
        if self.kind == "layer":
            self.bias = nn.Parameter(torch.zeros(options.width))

    def forward(self, x: Tensor) -> Tensor:
        options = self.options
        if self.kind == "layer":
            return functional.layer_norm(
                x, x.shape[-1:], self.gain, self.bias, options.norm_epsilon
            )
        if self.kind == "rms_gainless":
            return rms(x, options)
        return rms(x, options) * (self.gain if self.kind == "rms" else 1 + self.gain)


class Layer(nn.Module):
    def __init__(self, options: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.options = options
        last = options.layers - 1
        letter = options.window_pattern[index % len(options.window_pattern)]
        self.windowed = letter == "S" and not (options.full_last_layer and index == last)
        self.window = options.window if self.windowed else math.inf
        self.has_value_embed = options.value_embeddings and index % 2 == last % 2

        width, hidden, bias = options.width, options.hidden, options.bias
        queries, keys = options.heads * options.head_size, options.kv_heads * options.head_size
        self.attention_norm, self.mlp_norm = Norm(options), Norm(options)
        self.attention_branch_norm = Norm(options) if options.branch_norm else nn.Identity()
        self.mlp_branch_norm = Norm(options) if options.branch_norm else nn.Identity()
        if options.qk_gain:
            self.q_norm, self.k_norm = Norm(options, of_head=True), Norm(options, of_head=True)
        self.q = nn.Linear(width, queries, bias or options.qkv_bias)
        self.k = nn.Linear(width, keys, bias or options.qkv_bias)
        self.v = nn.Linear(width, keys, bias or options.qkv_bias)
        self.out = nn.Linear(queries, width, bias)
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)
        if options.mlp in ("swiglu", "geglu"):
            self.gate = nn.Linear(width, hidden, bias)
        if self.has_value_embed:
            self.value_embed = nn.Embedding(options.vocab, keys)
            self.value_gate = nn.Linear(options.gate_channels, options.kv_heads, bias=False)

    def forward(self, x: Tensor, tokens: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        mixed = self.attend(self.attention_norm(x), tokens, positions, visible)
        x = x + self.attention_branch_norm(self.out(mixed))
        change: Tensor = self.mlp_branch_norm(self.down(self.activate(self.mlp_norm(x))))
        return x + change

    def attend(self, x: Tensor, tokens: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        options = self.options
        heads = (-1, options.head_size)
        q, k, v = (projection(x).unflatten(-1, heads) for projection in (self.q, self.k, self.v))
        if self.has_value_embed:
            gate = 2 * self.value_gate(x[..., : options.gate_channels]).sigmoid()
            v = v + gate[..., None] * self.value_embed(tokens).unflatten(-1, heads)
        if options.qk_gain:
            q, k = self.q_norm(q), self.k_norm(k)
        if options.positions != "learned":
            frequencies = rotary_frequencies(options, self.windowed).to(x.device)
            angles = positions[..., None, None] * frequencies
            q, k = rotate(q, angles), rotate(k, angles)
        if options.qk_norm and not options.qk_gain:
            q, k = rms(q, options), rms(k, options)
        place = torch.arange(x.shape[1], device=x.device)
        mask = visible & (place[:, None] - place <= self.window)
        mixed = functional.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            mask[:, None],
            scale=options.attention_scale or None,
            enable_gqa=True,
        )
        return mixed.transpose(1, 2).flatten(2)

    def activate(self, x: Tensor) -> Tensor:
        up: Tensor = self.up(x)
        if self.options.mlp == "swiglu":
            return functional.silu(self.gate(x)) * up
        if self.options.mlp == "geglu":
            return functional.gelu(self.gate(x), approximate="tanh") * up
        if self.options.mlp == "gelu_exact":
            return functional.gelu(up)
        if self.options.mlp == "gelu":
            return functional.gelu(up, approximate="tanh")
        return up.relu().square()


class StokerForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = StokerConfig

    def __init__(self, config: StokerConfig) -> None:
        super().__init__(config)
        self.options = options = SimpleNamespace(**DEFAULTS | config.stoker)
        self.embed = nn.Embedding(options.vocab, options.width)
        if options.positions == "learned":
            self.positions = nn.Embedding(options.context, options.width)
        if options.embed_mix:
            self.residual_scale = nn.Parameter(torch.ones(options.layers))
            self.embed_scale = nn.Parameter(torch.zeros(options.layers))
        self.layers = nn.ModuleList(Layer(options, index) for index in range(options.layers))
        self.final_norm = Norm(options)
        if not options.tied_head:
            self.head = nn.Linear(options.width, options.vocab, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embed

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Tensor | None]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    def visible_keys(self, tokens: Tensor, real: Tensor) -> Tensor:
        """(batch, query, key). Padding sees itself, so that no query is left without a key."""
        place = torch.arange(tokens.shape[1], device=tokens.device)
        documents = (tokens == self.options.document_separator).cumsum(-1)
        same_document = documents[:, :, None] == documents[:, None]
        earlier = place[:, None] > place
        return (earlier & same_document & real[:, None]) | (place[:, None] == place)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        options = self.options
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        positions = (real.cumsum(-1) - 1).clamp(min=0)
        embedding = self.embed(input_ids)
        if options.scaled_embed:
            embedding = embedding * math.sqrt(options.width)
        if options.positions == "learned":
            embedding = embedding + self.positions(positions)
        x = embedding = rms(embedding, options) if options.embed_norm else embedding
        visible = self.visible_keys(input_ids, real)
        for index, layer in enumerate(self.layers):
            if options.embed_mix:
                x = self.residual_scale[index] * x + self.embed_scale[index] * embedding
            x = layer(x, input_ids, positions, visible)

        head = self.embed if options.tied_head else self.head
        logits = functional.linear(self.final_norm(x), head.weight).float()
        if options.logit_cap:
            logits = options.logit_cap * (logits / options.logit_cap).tanh()
        loss = None
        if labels is not None:
            loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)
