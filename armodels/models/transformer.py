"""A pre-norm decoder-only Transformer (Vaswani et al., 2017), for text and for VQ codes.

The defaults are RMSNorm, RoPE, QK-norm and SwiGLU, which is Qwen3's layout. Options reach GPT-2's and Llama's.

    x + attention(norm(x))         each position sees itself and those before it
    x + feed_forward(norm(x))

When the context is full, the last half is kept and read again:

    |-------- window 0 --------|
                  |- context --|-- counted --|
                               |- context --|-- counted --|
"""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, model_validator
from torch import Tensor, nn

from armodels.core.condition import UNCONDITIONAL, Condition, LabelEmbedding
from armodels.core.domain import Domain
from armodels.core.heads import LinearHead
from armodels.core.masks import causal_attention
from armodels.core.network import Cache, Position, SequenceNetwork, put, take
from armodels.core.options import Options
from armodels.core.windows import cut, window_start
from armodels.models.rotary import RopeScaling, rotate, rotations

SLOT_STEP = 64  # caches come in few sizes, so that requests of like length share a CUDA graph


class TransformerConfig(Options):
    layers: int = Field(4, ge=1)
    width: int = Field(128, ge=2)
    heads: int = Field(4, ge=1)
    kv_heads: int | None = Field(None, ge=1)
    """Key and value heads: fewer than `heads` is grouped-query attention, 1 is multi-query. Defaults to `heads`."""
    head_width: int | None = Field(None, ge=2)
    """Defaults to width / heads."""
    hidden: int | None = Field(None, ge=1)
    """Width of the feed-forward layers. Defaults to about 8/3 x width for swiglu, 4 x width otherwise."""
    context: int = Field(128, ge=2)
    """Tokens that attention can span. Over an image's codes it is the whole image."""
    positions: Literal["rope", "learned"] = "rope"
    rope_theta: float = Field(10_000.0, gt=1)
    rope_scaling: RopeScaling | None = None
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = Field(1e-6, gt=0)
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"
    attention_bias: bool = False
    feed_forward_bias: bool = False
    qk_norm: bool = True
    """RMS-normalise each head's queries and keys."""
    tie_embeddings: bool = False
    dropout: float = Field(0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(f"model.width={self.width} must be a multiple of model.heads={self.heads}.")
        if self.heads % self.key_heads:
            raise ValueError(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}.")
        if self.positions == "rope" and self.head_size % 2:
            raise ValueError(f"RoPE needs an even head width, but model.width / model.heads is {self.head_size}.")
        return self

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def hidden_size(self) -> int:
        return self.hidden or (-(-self.width * 8 // (3 * 32)) * 32 if self.activation == "swiglu" else 4 * self.width)


@dataclass(kw_only=True)
class TransformerCache(Cache):
    keys_values: Tensor
    """(layers, 2, batch, kv_heads, slots, head_width) of the current window."""
    inputs: Tensor
    """(batch, slots): the current window's inputs, to read again when it is full."""


def make_norm(config: TransformerConfig) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.width, eps=config.norm_eps)


def zeroed(layer: nn.Linear) -> nn.Linear:
    """A residual branch that starts at zero trains sooner."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.splits = [config.heads, config.key_heads, config.key_heads]
        self.dropout = config.dropout
        size = config.head_size
        self.query_key_value = nn.Linear(config.width, sum(self.splits) * size, config.attention_bias)
        self.query_norm = nn.RMSNorm(size, config.norm_eps) if config.qk_norm else None
        self.key_norm = nn.RMSNorm(size, config.norm_eps) if config.qk_norm else None
        self.output = zeroed(nn.Linear(config.heads * size, config.width, config.attention_bias))

    def forward(self, x: Tensor, rotation: Tensor | None, stored: Tensor | None, start: Position = 0) -> Tensor:
        """`stored` is this layer's keys and values. Those of `x` are written to it, from slot `start`."""
        query, key, value = self.query_key_value(x).unflatten(-1, (sum(self.splits), -1)).split(self.splits, dim=2)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query.to(x.dtype)), self.key_norm(key.to(x.dtype))
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
        place = start if isinstance(start, Tensor) else None  # a graph's shapes are fixed, so it masks unused slots
        if stored is not None:
            put(stored[0], start, key, dim=2)
            put(stored[1], start, value, dim=2)
            key, value = stored if place is not None else stored[:, :, :, : start + x.shape[1]]
        mixed = causal_attention(query, key, value, self.dropout if self.training else 0.0, place)
        return self.output(rearrange(mixed, "b h t d -> b t (h d)"))


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.activation = config.activation
        gates = 2 if config.activation == "swiglu" else 1
        self.up = nn.Linear(config.width, gates * config.hidden_size, config.feed_forward_bias)
        self.down = zeroed(nn.Linear(config.hidden_size, config.width, config.feed_forward_bias))

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * value)
        return self.down(F.gelu(self.up(x), approximate="tanh" if self.activation == "gelu_tanh" else "none"))


class Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Tensor | None, stored: Tensor | None, start: Position = 0) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, stored, start))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Transformer(SequenceNetwork):
    Config = TransformerConfig
    config: TransformerConfig
    rotations: Tensor | None

    def __init__(self, config: TransformerConfig, domain: Domain) -> None:
        super().__init__(config, domain)
        self.context = domain.length or config.context
        scale = config.width**-0.5 if config.tie_embeddings else 1.0  # a tied matrix must also give small logits
        self.embedding = nn.Embedding(self.inputs, config.width)
        # A grid has edges and a middle, which relative positions alone don't tell apart.
        absolute = config.positions == "learned" or domain.grid is not None
        self.positions = nn.Embedding(self.context, config.width) if absolute else None
        for table in filter(None, (self.embedding, self.positions)):
            nn.init.normal_(table.weight, std=scale)
        self.labels = LabelEmbedding(domain.labels, config.width, scale) if domain.labels else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = make_norm(config)
        self.head = LinearHead(config.width, domain.vocab, self.embedding if config.tie_embeddings else None)
        columns = domain.grid and domain.grid[1]
        turns = None
        if config.positions == "rope":
            turns = rotations(self.context, config.head_size, config.rope_theta, config.rope_scaling, columns)
        self.register_buffer("rotations", turns, persistent=False)

    def _window(
        self, inputs: Tensor, condition: Condition, stored: Tensor | None = None, start: Position = 0
    ) -> Tensor:
        """Features of `inputs`, which stand from place `start` of one window."""
        x = self.embedding(inputs)
        if self.positions is not None:
            x = x + take(self.positions.weight, start, inputs.shape[1], dim=0)
        if self.labels is not None:
            x = x + self.labels.of(condition, len(inputs))[:, None]
        x = self.dropout(x)
        rotation = None if self.rotations is None else take(self.rotations, start, inputs.shape[1])
        for layer, block in enumerate(self.blocks):
            x = block(x, rotation, None if stored is None else stored[layer], start)
        return self.norm(x)

    def read(self, inputs: Tensor, condition: Condition) -> Tensor:
        if inputs.shape[1] <= self.context:
            return self._window(inputs, condition)
        parts = [
            self._window(inputs[:, start:stop], condition)[:, first - start :]
            for start, first, stop in cut(inputs.shape[1], *self.windows())
        ]
        return torch.cat(parts, dim=1)

    def slots(self, length: int) -> int:
        """The places that a cache needs for rows of `length` tokens."""
        return min(self.context, (length // SLOT_STEP + 1) * SLOT_STEP)

    def new_cache(self, batch: int, length: int, condition: Condition = UNCONDITIONAL) -> TransformerCache:
        config, slots = self.config, self.slots(length)
        shape = (config.layers, 2, batch, config.key_heads, slots, config.head_size)
        return TransformerCache(
            condition=condition,
            keys_values=torch.zeros(shape, dtype=self.dtype, device=self.device),
            inputs=torch.zeros(batch, slots, dtype=torch.long, device=self.device),
        )

    def read_next(self, inputs: Tensor, cache: TransformerCache) -> Tensor:
        position, (context, overlap) = cache.position, self.windows()
        filled: Position
        if isinstance(position, Tensor):  # `phase` keeps such a step from sliding the window
            filled = torch.minimum(position, overlap + (position - overlap) % (context - overlap))
        else:
            old_start = window_start(position - 1, context, overlap)
            new_start = window_start(position + inputs.shape[1] - 1, context, overlap)
            filled = position - old_start
            if new_start != old_start:
                inputs = torch.cat([cache.inputs[:, :filled], inputs], dim=1)[:, new_start - old_start :]
                filled = 0
        put(cache.inputs, filled, inputs)
        return self._window(inputs, cache.condition, cache.keys_values, filled)[:, -1]

    def phase(self, position: int) -> int | None:
        slides = window_start(position, *self.windows()) != window_start(position - 1, *self.windows())
        return None if slides else 0

    @property
    def receptive_field(self) -> int:
        return self.context

    def windows(self, span: int = 0) -> tuple[int, int]:
        return self.context, self.context // 2

    def sees(self, position: int) -> Tensor:
        lag = int(self.domain.first_given)  # with no start token, input i is token i rather than token i - 1
        return torch.arange(position) + 1 - lag >= window_start(position - lag, *self.windows())

    def describe_reach(self) -> str:
        return f"context {self.context:,} tokens"
