"""The rest of a Transformer's step: the embedding, attention and the draw.

An item is one input of one stream. A step has one for each stream; a prompt has `count`, from slot `slot` on.
"""

import triton
import triton.language as tl

from armodels.kernels.gpu.draw import INFINITY, Chunk, draw
from armodels.kernels.gpu.overlap import wait_turn


@triton.jit(do_not_specialize=["count", "stride"])
def embed(
    inputs: tl.tensor,
    embedding: tl.tensor,
    positions: tl.tensor,
    labels: tl.tensor,
    x: tl.tensor,
    slot: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    span: tl.constexpr,
    launch_pdl: tl.constexpr,
) -> None:
    wait_turn(launch_pdl)
    item, across = tl.program_id(0).to(tl.int64), tl.arange(0, span)
    stream, place, inside = item // count, tl.load(slot) + item % count, across < width
    total = tl.load(embedding + tl.load(inputs + stream * stride + place) * width + across, inside, 0.0)
    if positions is not None:
        total += tl.load(positions + place * width + across, inside, 0.0)
    if labels is not None:
        total += tl.load(labels + stream * width + across, inside, 0.0)
    tl.store(x + item * width + across, total, inside)


@triton.jit
def turned(
    head: tl.tensor,
    gain: tl.tensor,
    rotations: tl.tensor,
    place: tl.tensor,
    eps: tl.constexpr,
    context: tl.constexpr,
    size: tl.constexpr,
    span: tl.constexpr,
) -> tl.tensor:
    """A query or a key, after its norm and its rotation."""
    across = tl.arange(0, span)
    inside, partner = across < size, (across + size // 2) % size
    x, other = tl.load(head + across, inside, 0.0), tl.load(head + partner, inside, 0.0)
    if gain is not None:
        scale = 1 / tl.sqrt(tl.sum(x * x, 0) / size + eps)
        x, other = x * scale * tl.load(gain + across, inside, 0.0), other * scale * tl.load(gain + partner)
    if rotations is not None:
        cos = rotations + place * (size // 2) + across % (size // 2)
        x = x * tl.load(cos) + tl.where(across < size // 2, -other, other) * tl.load(cos + context * (size // 2))
    return x


@triton.jit(do_not_specialize=["count", "slots", "stores", "mixes"])
def attend(
    projected: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    rotations: tl.tensor,
    memory: tl.tensor,
    mixed: tl.tensor,
    slot: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    stores: tl.tensor,
    mixes: tl.tensor,
    eps: tl.constexpr,
    context: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    span: tl.constexpr,
    block: tl.constexpr,
    launch_pdl: tl.constexpr,
) -> None:
    """One head of one item. `memory` is (streams, key_heads, slots, [key, value], size).

    A program reads only earlier slots than its own. So a step can store and mix in one launch; a prompt takes two.
    """
    wait_turn(launch_pdl)
    item, head, across = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, span)
    place, key_head, inside = tl.load(slot) + item % count, head // (heads // key_heads), across < size
    own = projected + item * ((heads + 2 * key_heads) * size)
    key = turned(own + (heads + key_head) * size, key_gain, rotations, place, eps, context, size, span)
    value = tl.load(own + (heads + key_heads + key_head) * size + across, inside, 0.0)
    key, value = key.to(memory.dtype.element_ty), value.to(memory.dtype.element_ty)
    stored = memory + (item // count * key_heads + key_head) * slots * (2 * size)
    if (stores != 0) & (head % (heads // key_heads) == 0):
        tl.store(stored + place * (2 * size) + across, key, inside)
        tl.store(stored + place * (2 * size) + size + across, value, inside)
    if mixes != 0:
        query = turned(own + head * size, query_gain, rotations, place, eps, context, size, span) * size**-0.5
        best, result = tl.sum(query * key.to(tl.float32), 0), value.to(tl.float32)
        total, start = tl.full((), 1, tl.float32), tl.full((), 0, tl.int64)
        while start < place:
            earlier = start + tl.arange(0, block)
            cells = stored + earlier[:, None] * (2 * size) + across[None, :]
            filled = (earlier < place)[:, None] & inside[None, :]
            keys, values = tl.load(cells, filled, 0.0), tl.load(cells + size, filled, 0.0)
            scores = tl.where(earlier < place, tl.sum(keys.to(tl.float32) * query[None, :], 1), -INFINITY)
            better = tl.maximum(best, tl.max(scores, 0))
            weights, fading = tl.exp(scores - better), tl.exp(best - better)
            result = result * fading + tl.sum(weights[:, None] * values.to(tl.float32), 0)
            total, best = total * fading + tl.sum(weights, 0), better
            start += block
        tl.store(mixed + (item * heads + head) * size + across, (result / total).to(mixed.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "stride"])
def draw_inputs(
    chunk: Chunk,
    record: tl.tensor,
    inputs: tl.tensor,
    slot: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    vocab: tl.constexpr,
    twins: tl.constexpr,
    block: tl.constexpr,
    launch_pdl: tl.constexpr,
) -> None:
    """Settle one row's token, and make it the next input of its streams."""
    wait_turn(launch_pdl)
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    token = draw(chunk, record, row, row, row < rows, rows, tl.load(step), vocab, vocab, False, twins == 2, block)
    for twin in tl.static_range(twins):
        tl.store(inputs + (row + twin * rows) * stride + tl.load(slot) + 1, token)


@triton.jit
def move_on(slot: tl.tensor, step: tl.tensor, launch_pdl: tl.constexpr) -> None:
    wait_turn(launch_pdl)
    tl.store(slot, tl.load(slot) + 1)
    tl.store(step, tl.load(step) + 1)
