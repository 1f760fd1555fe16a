"""The gated stack, its head and the draw, as one loop over time. It serves WaveNet, and each row of PixelCNN.

A program takes LANES streams through every step, and shares nothing with the others. Its pace is set by how fast one
multiprocessor reads the weights. So they come by descriptor, and are the left side of each product: from Hopper on,
they then go from the L2 cache to the tensor cores with no thread touching them. Activations are (features, LANES).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from armodels.kernels.gpu.draw import Chunk, draw
from armodels.kernels.gpu.matrix import SMALLEST_TILE, Matrix, product, scaled, sigmoid

LANES = tl.constexpr(SMALLEST_TILE)
RUN = tl.constexpr(8)  # tensor cores give a thread rows this far apart, so it holds both halves of a gate


class Weights(NamedTuple):
    """Every width is padded with zeros to a size of tile."""

    embedding: Tensor
    """(channels, vocab + 1, width): a step's input is the sum over its channels. The last token is the start."""
    gates: Matrix
    """(layers x width / RUN x [signal, opening] x RUN, [delayed, present] x width)"""
    residuals: Matrix
    """(layers x width, width). The last layer's is zero."""
    skip: Matrix
    """(skip_width, layers x width)"""
    hidden: Matrix
    """(channels x skip_width, skip_width)"""
    output: Matrix
    """(channels x outputs, skip_width)"""
    earlier: Tensor
    """(channels, channels, skip_width): what a channel's head takes from the value of each channel before it."""
    offsets: Tensor
    """(layers + 1,): where each layer's slots start in the ring, at place 0."""


class State(NamedTuple):
    recent: Tensor
    """(streams, channels): each channel's latest token."""
    ring: Tensor
    """(streams, slots, width). A layer has a slot more than its dilation: it reads the first and writes the last.
    All move on by one slot at each place."""
    gated: Tensor
    """(streams, layers x width)"""
    features: Tensor
    """(streams, skip_width)"""
    hidden: Tensor


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN for the draw to report


@triton.jit
def run_stack(
    weights: Weights,
    gates: tl.tensor_descriptor,
    residuals: tl.tensor_descriptor,
    state: State,
    biases: tl.tensor,
    following: tl.tensor,
    share: tl.tensor,
    stream: tl.tensor,
    live: tl.tensor,
    place: tl.tensor,
    vocab: tl.constexpr,
    channels: tl.constexpr,
    layers: tl.constexpr,
    slots: tl.constexpr,
    width: tl.constexpr,
    bias_width: tl.constexpr,
    block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """`state.gated` at `place`, from `state.recent`. The gates get `biases`, `share` of the way to `following`."""
    operand: tl.constexpr = state.ring.dtype.element_ty  # type: ignore[attr-defined]
    parts: tl.constexpr = width // block
    across = tl.arange(0, width)[:, None]
    x = tl.full((width, LANES), 0, tl.float32)
    for channel in tl.static_range(channels):
        token = tl.load(state.recent + stream * channels + channel, live, 0)
        x += tl.load(weights.embedding + (channel * (vocab + 1) + token) * width + across)
    ring, turn, present = state.ring + stream * (slots * width) + across, place % slots, x.to(operand)
    for index in tl.range(layers * parts, num_stages=stages):  # one loop, so that loads run ahead across layers
        layer, start = index // parts, index % parts * block
        oldest = turn + tl.load(weights.offsets + layer)
        newest = turn + tl.load(weights.offsets + layer + 1) - 1
        delayed = tl.load(ring + tl.where(oldest < slots, oldest, oldest - slots) * width, live, 0.0)
        both = product(gates.load([2 * index * block, 0]), delayed, None)
        both = product(gates.load([2 * index * block, width]), present, both)
        tl.store(ring + tl.where(newest < slots, newest, newest - slots) * width, present, live & (start == 0))
        both = scaled(both, weights.gates, 2 * index * block + tl.arange(0, 2 * block)[:, None])
        signal, opening = both.reshape(block // RUN, 2, RUN, LANES).permute(0, 2, 3, 1).reshape(block, LANES, 2).split()
        part = start + tl.arange(0, block)[:, None]
        if bias_width:
            cell, inside = 2 * layer * bias_width + part, live & (part < bias_width)
            signal += between(biases + cell, following + cell, share, inside)
            opening += between(biases + cell + bias_width, following + cell + bias_width, share, inside)
        gated = ((2 * sigmoid(2 * signal) - 1) * sigmoid(opening)).to(operand)
        residual = product(residuals.load([layer * width, start]), gated, None)
        tl.store(state.gated + (stream * layers + layer) * width + part, gated, live)
        x += residual * tl.load(weights.residuals.scale + layer * width + across)
        x += tl.load(weights.residuals.bias + layer * width + across) * (1 / parts)
        present = x.to(operand) if parts == 1 else tl.where(start + block == width, x.to(operand), present)


@triton.jit
def between(first: tl.tensor, second: tl.tensor, share: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return (1 - share) * tl.load(first, inside, 0.0) + share * tl.load(second, tl.where(inside, share, 0.0) > 0, 0.0)


@triton.jit
def dense(
    matrix: Matrix,
    tiles: tl.tensor_descriptor,
    first: tl.tensor,
    source: tl.tensor,
    stream: tl.tensor,
    live: tl.tensor,
    inputs: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """A tile's height of a layer's outputs, from `first` on. `source` is (streams, inputs)."""
    total = tl.full((height, LANES), 0, tl.float32)
    for start in tl.range(0, inputs, depth, num_stages=stages):
        x = tl.load(source + stream * inputs + start + tl.arange(0, depth)[:, None], live, 0.0)
        total = product(tiles.load([first, start]), x, total)
    return scaled(total, matrix, first + tl.arange(0, height)[:, None])


@triton.jit(do_not_specialize=["record_rows", "frames", "origin", "hop", "rows", "first", "last", "position"])
def sample(
    weights: Weights,
    gates: tl.tensor_descriptor,
    residuals: tl.tensor_descriptor,
    skip: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    state: State,
    chunk: Chunk,
    record: tl.tensor,
    record_rows: tl.tensor,
    biases: tl.tensor,
    frames: tl.tensor,
    origin: tl.tensor,
    hop: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    position: tl.tensor,
    vocab: tl.constexpr,
    size: tl.constexpr,
    outputs: tl.constexpr,
    mixture: tl.constexpr,
    twins: tl.constexpr,
    channels: tl.constexpr,
    layers: tl.constexpr,
    slots: tl.constexpr,
    width: tl.constexpr,
    skip_width: tl.constexpr,
    bias_width: tl.constexpr,
    block: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
    draw_block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Steps `first` up to `last` of `chunk`. The first is token `position` of the clip, or of the image's row.

    `biases` is (streams, frames, layers, 2 x bias_width), with a frame every `hop` places from place `origin`.
    """
    lane, own = tl.arange(0, LANES), LANES // twins
    row = (tl.program_id(0) * own + lane % own).to(tl.int64)
    stream, live = row + lane // own * rows, row < rows
    streams, lives, down = stream[None, :], live[None, :], tl.arange(0, height)[:, None]
    operand: tl.constexpr = state.ring.dtype.element_ty  # type: ignore[attr-defined]
    step = first
    while step < last:
        place, channel = (position + step - first) // channels, (position + step - first) % channels
        if channel == 0:
            frame = tl.minimum((place - origin) // hop, frames - 1)
            share = ((place - origin) % hop).to(tl.float32) / hop
            now = biases + (streams * frames + frame) * (2 * layers * bias_width)
            following = now + tl.minimum(1, frames - 1 - frame) * (2 * layers * bias_width)
            run_stack(
                weights, gates, residuals, state, now, following, share, streams, lives, place,
                vocab, channels, layers, slots, width, bias_width, block, stages,
            )  # fmt: skip
            tl.debug_barrier()
            for top in range(0, skip_width, height):
                y = dense(weights.skip, skip, top, state.gated, streams, lives, layers * width, height, depth, stages)
                tl.store(state.features + streams * skip_width + top + down, relu(y).to(operand), lives)
        tl.debug_barrier()
        for top in range(0, skip_width, height):
            start = channel * skip_width + top
            y = dense(weights.hidden, hidden, start, state.features, streams, lives, skip_width, height, depth, stages)
            for earlier in tl.static_range(channels - 1):  # the weight is zero for channels that are still to come
                value = tl.load(state.recent + streams * channels + earlier, lives, 0) * (2 / (vocab - 1)) - 1
                y += value * tl.load(weights.earlier + (channel * channels + earlier) * skip_width + top + down)
            tl.store(state.hidden + streams * skip_width + top + down, relu(y).to(operand), lives)
        tl.debug_barrier()
        for top in range(0, outputs, height):
            start = channel * outputs + top
            y = dense(weights.output, output, start, state.hidden, streams, lives, skip_width, height, depth, stages)
            tl.store(chunk.params + streams * size + top + down, y, lives & (top + down < size))
        tl.debug_barrier()
        target = record + step.to(tl.int64) * record_rows * size
        token = draw(chunk, target, row, stream, live, rows, step, vocab, size, mixture, twins == 2, draw_block)
        tl.store(state.recent + stream * channels + channel, token, live)
        tl.debug_barrier()
        step += 1
