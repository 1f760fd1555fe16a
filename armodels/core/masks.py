"""Everything that keeps the future hidden: the shift, and the attention, dilated and 2-D masks.

Convolutions here are masked by shape, not by zeroed weights: a tap that would see the future doesn't exist.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHORT = 512  # up to here, a layer's attention scores are small enough to keep


def shift(x: Tensor, by: int = 1, dim: int = 1) -> Tensor:
    """Move `x` later by `by` places along `dim`, so that place i holds x[i - by]. Zeros come in."""
    size = x.shape[dim]
    by = min(by, size)
    kept, dropped = x.split([size - by, by], dim)
    return torch.cat([torch.zeros_like(dropped), kept], dim)


def shift_tokens(tokens: Tensor, first: Tensor) -> Tensor:
    """The inputs that predict `tokens`: each token's predecessor, with `first` (batch,) before the row."""
    return torch.cat([first[:, None], tokens[:, :-1]], dim=1)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, place: Tensor | None = None
) -> Tensor:
    """Fused attention in which each query sees the keys up to its own. The queries are the last of the keys.

    Shapes are (batch, heads, positions, head width); keys and values may have fewer heads. With `place`, there is
    one query, which stands there among the keys.

        x . . .
        x x . .
        x x x .
        x x x x
    """
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16 and queries == keys <= SHORT:
        return _short_attention(query, key, value, dropout)
    mask = None
    if place is not None:
        mask = torch.arange(keys, device=query.device)[None] <= place
    elif 1 < queries < keys:  # is_causal would align the triangle with the first key, not the last
        mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    causal, grouped = mask is None and bool(queries == keys), bool(query.shape[1] != key.shape[1])
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=causal, enable_gqa=grouped)


def _short_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """The same, as plain matrix products. On a CPU, the fused kernel's bf16 backward pass is several times slower."""
    batch, heads, length, width = query.shape
    future = query.new_full((length, length), -torch.inf).triu(1).repeat(heads // key.shape[1], 1)
    scores = torch.baddbmm(future, query.reshape(-1, len(future), width), key.flatten(0, 1).mT, alpha=width**-0.5)
    return (F.dropout(scores.softmax(-1), dropout) @ value.flatten(0, 1)).view(batch, heads, length, width)


def dilated_taps(x: Tensor, dilation: int) -> Tensor:
    """What a causal convolution of size 2 sees at each place of (batch, time, width): x[t - dilation], then x[t].

    x . . . x . . .      (dilation 4)
            t
    """
    return torch.cat([shift(x, dilation), x], dim=-1)


def convolve_rows(x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """A 2-D convolution over (batch, rows, columns, width) that sees its own row and those above, never below.

    x x x      (a 2 x 3 kernel; o is the output's place)
    x o x
    . . .
    """
    above, side = (weight.shape[2] - 1) * dilation, weight.shape[3] // 2 * dilation
    padded = F.pad(x, (0, 0, 0, 0, above, 0)).permute(0, 3, 1, 2)
    return F.conv2d(padded, weight, bias, padding=(0, side), dilation=dilation).permute(0, 2, 3, 1)
