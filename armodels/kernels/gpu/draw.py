"""From a distribution's parameters to a token: `sampling.controls` and `Distribution.draw`, restated.

A stream is one of the network's rows. Under guidance there are two for each row: all with labels, then all without.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from armodels.core.distributions import DRAWS, MIN_LOG_SCALE

NOISES = tl.constexpr(DRAWS)
LOG_SCALE_LIMIT = tl.constexpr(-MIN_LOG_SCALE)
INFINITY = tl.constexpr(math.inf)
INFINITY_BITS = tl.constexpr(0x7F800000)


class Rules(NamedTuple):
    """The controls. They reach the kernels in a tensor, so new values need no new kernel or graph."""

    guidance: float
    penalised: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    temperature: float
    top_k: float
    top_p: float
    widest_gap: float
    """How far a logit may be below the best, after the temperature. This is min-p."""


GUIDANCE, PENALISED, REPETITION, FREQUENCY, PRESENCE, TEMPERATURE, TOP_K, TOP_P, WIDEST_GAP = (
    tl.constexpr(index) for index in range(len(Rules._fields))
)


class Chunk(NamedTuple):
    tokens: Tensor
    """(steps, rows), as in `Feed`. A token stays negative if its distribution isn't finite."""
    noise: Tensor
    rules: Tensor
    seen: Tensor
    """(rows, vocab) as in `Tally`, but float32. Untouched without penalties, as is `drawn`."""
    drawn: Tensor
    params: Tensor
    """(streams, size): the head's output."""
    logits: Tensor
    """(streams, size): the same, after guidance and penalties."""


@triton.jit
def adjust(
    chunk: Chunk,
    record: tl.tensor,
    row: tl.tensor,
    stream: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    choices: tl.constexpr,
    guided: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Fill in `chunk.logits` and `record`. Gives the best logit, or infinity if some parameter isn't finite."""
    best = tl.full((row.shape[0], block), -INFINITY, tl.float32)
    penalised = tl.load(chunk.rules + PENALISED) > 0
    for start in range(0, size, block):
        column = start + tl.arange(0, block)[None, :]
        cell, inside = row[:, None] * size + column, live[:, None] & (column < size)
        params = tl.load(chunk.params + cell, inside, 0.0)
        if guided:
            plain = tl.load(chunk.params + (row + rows)[:, None] * size + column, inside, 0.0)
            params = plain + tl.load(chunk.rules + GUIDANCE) * (params - plain)
        tl.store(record + cell, params, inside & (stream < rows)[:, None])
        if penalised:
            seen, drawn = tl.load(chunk.seen + cell, inside, 0.0), tl.load(chunk.drawn + cell, inside, 0.0)
            penalty = tl.load(chunk.rules + REPETITION)
            params = tl.where(seen > 0, tl.where(params > 0, params / penalty, params * penalty), params)
            params -= tl.load(chunk.rules + FREQUENCY) * drawn
            params -= tl.where(drawn > 0, tl.load(chunk.rules + PRESENCE), 0.0)
        tl.store(chunk.logits + stream[:, None] * size + column, params, inside)
        logits = tl.where(column < choices, params, -INFINITY)
        best = tl.maximum(best, tl.where(tl.abs(params) < INFINITY, logits, INFINITY))
    return tl.max(best, 1)


@triton.jit
def weights_of(
    logits: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    bound: tl.tensor,
    column: tl.tensor,
    by_count: tl.constexpr,
    choices: tl.constexpr,
) -> tl.tensor:
    """1, or its weight, for each token whose gap to the best is at most `bound`."""
    inside = live[:, None] & (column < choices)
    gaps = (best[:, None] - tl.load(logits[:, None] + column, inside, 0.0)) * sharpness
    return tl.where(inside & (gaps <= bound[:, None]), 1.0 if by_count else tl.exp(-gaps), 0.0)


@triton.jit
def mass(
    logits: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    bound: tl.tensor,
    by_count: tl.constexpr,
    choices: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    total = tl.full((best.shape[0], block), 0, tl.float32)
    for start in range(0, choices, block):
        total += weights_of(
            logits, live, best, sharpness, bound, start + tl.arange(0, block)[None, :], by_count, choices
        )
    return tl.sum(total, 1)


@triton.jit
def reaching(weights: tl.tensor, totals: tl.tensor, needed: tl.tensor) -> tl.tensor:
    """The first column at which the running total is `needed`. Never one of no weight, whatever the rounding."""
    column = tl.arange(0, weights.shape[1])[None, :]
    reached = tl.where((weights > 0) & (totals >= needed[:, None]), column, weights.shape[1])
    return tl.minimum(tl.min(reached, 1), tl.max(tl.where(weights > 0, column, 0), 1))


@triton.jit
def threshold(
    logits: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    needed: tl.tensor,
    by_count: tl.constexpr,
    choices: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The least bound whose `mass` is `needed`. Positive floats are ordered as their bits, so 31 halvings find it."""
    low = tl.full((best.shape[0],), 0, tl.int32)
    high = low + INFINITY_BITS
    for _ in range(31):
        middle = low + (high - low) // 2
        bound = middle.to(tl.float32, bitcast=True)
        enough = mass(logits, live, best, sharpness, bound, by_count, choices, block) >= needed
        low, high = tl.where(enough, low, tl.minimum(middle + 1, high)), tl.where(enough, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def pick(
    logits: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    uniform: tl.tensor,
    rules: tl.tensor,
    choices: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The token at which the running total reaches its share. Among many, its block is found first."""
    temperature, top_k, top_p = tl.load(rules + TEMPERATURE), tl.load(rules + TOP_K), tl.load(rules + TOP_P)
    sharpness = 1 / tl.maximum(temperature, 1e-30)
    bound = tl.full((best.shape[0],), INFINITY, tl.float32)
    if top_k < choices:
        bound = threshold(logits, live, best, sharpness, top_k, True, choices, block)
    if top_p < 1:
        needed = top_p * mass(logits, live, best, sharpness, bound, False, choices, block)
        bound = tl.minimum(bound, threshold(logits, live, best, sharpness, needed, False, choices, block))
    bound = tl.minimum(bound, tl.load(rules + WIDEST_GAP))
    share = tl.where(temperature > 0, uniform, 0.0)  # greedy takes the first of the best
    across = tl.arange(0, block)[None, :]
    if choices <= block:
        weights = weights_of(logits, live, best, sharpness, bound, across, False, choices)
        token = reaching(weights, tl.cumsum(weights, 1), share * tl.sum(weights, 1))
    else:
        count: tl.constexpr = (choices + block - 1) // block
        blocks = tl.arange(0, triton.next_power_of_2(count))[None, :]
        masses = tl.full((best.shape[0], blocks.shape[1]), 0, tl.float32)
        totals = masses  # kept by hand, since Triton 3.6 can't compile a cumsum this short
        for index in range(count):
            weights = weights_of(logits, live, best, sharpness, bound, index * block + across, False, choices)
            total = tl.sum(weights, 1)[:, None]
            masses, totals = tl.where(blocks == index, total, masses), totals + tl.where(blocks >= index, total, 0.0)
        needed = share * tl.max(totals, 1)
        chosen = reaching(masses, totals, needed)
        needed -= tl.max(tl.where(blocks < chosen[:, None], totals, 0.0), 1)
        weights = weights_of(logits, live, best, sharpness, bound, chosen[:, None] * block + across, False, choices)
        token = chosen * block + reaching(weights, tl.cumsum(weights, 1), needed)
    return token


@triton.jit
def draw(
    chunk: Chunk,
    record: tl.tensor,
    row: tl.tensor,
    stream: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    vocab: tl.constexpr,
    size: tl.constexpr,
    mixture: tl.constexpr,
    guided: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Settle one step of `chunk.tokens` for a vector of int64 rows. Gives tokens that are always in the vocabulary.

    A row may come twice, once for each of its streams. Both get the same token, and only the first writes it.
    """
    choices: tl.constexpr = size // 3 if mixture else size
    cell, logits = step * rows + row, chunk.logits + stream * size
    given = tl.load(chunk.tokens + cell, live, 0)
    best = adjust(chunk, record, row, stream, live, rows, size, choices, guided, block)
    tl.debug_barrier()  # the logits are written, and the old token and tally have been read
    token = pick(logits, live, best, tl.load(chunk.noise + cell * NOISES, live, 0.5), chunk.rules, choices, block)
    if mixture:
        uniform = tl.load(chunk.noise + cell * NOISES + 1, live, 0.5)
        log_scale = tl.load(logits + 2 * choices + token, live, 0.0)
        scale = tl.exp(tl.minimum(tl.maximum(log_scale, -LOG_SCALE_LIMIT), LOG_SCALE_LIMIT))
        spread = tl.load(chunk.rules + TEMPERATURE) * scale * tl.log(uniform / (1 - uniform))
        level = (tl.load(logits + choices + token, live, 0.0) + spread + 1) * ((vocab - 1) / 2)
        token = tl.where(level > 0, tl.minimum(level + 0.5, vocab - 1), 0.0).to(tl.int32)  # which also catches NaN
    settled = tl.where(given < 0, token.to(tl.int64), given)
    writes = live & (stream < rows) & (given < 0) & (best < INFINITY)
    if tl.load(chunk.rules + PENALISED) > 0:
        times = tl.load(chunk.drawn + row * vocab + settled, writes, 0.0)
        tl.debug_barrier()
        tl.store(chunk.drawn + row * vocab + settled, times + 1, writes)
        tl.store(chunk.seen + row * vocab + settled, 1.0, writes)
    tl.store(chunk.tokens + cell, settled, writes)
    return settled
