"""The gated stack, its head and the draw, as one loop over time. It serves WaveNet, and each row of PixelCNN.

A program takes LANES streams through every step, and shares nothing with the others. Inside the stack, activations
stay in registers. Between the stack, the head and the draw they pass through memory, with a barrier each time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from armodels.kernels.gpu.draw import Chunk, draw
from armodels.kernels.gpu.matrix import SMALLEST_TILE, Matrix, product, scaled, sigmoid

LANES = tl.constexpr(SMALLEST_TILE)


class Weights(NamedTuple):
    """Every width is padded with zeros to a size of tile."""

    embedding: Tensor
    """(channels, vocab + 1, width): a step's input is the sum over its channels. The last token is the start."""
    gates: Matrix
    """(layers x [signal, opening] x width, [delayed, present] x width)"""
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
    """(layers + 1,): where each layer's slots start in the ring."""


class State(NamedTuple):
    recent: Tensor
    """(streams, channels): each channel's latest token."""
    ring: Tensor
    """(streams, slots, width). A layer has a slot more than its dilation, so no step reads the slot that it writes."""
    features: Tensor
    """(streams, skip_width)"""
    hidden: Tensor


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN for the draw to report


@triton.jit
def run_stack(
    weights: Weights,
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
    skip_width: tl.constexpr,
    bias_width: tl.constexpr,
    block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """`state.features` at `place`, from `state.recent`. The gates get `biases`, `share` of the way to `following`."""
    operand: tl.constexpr = state.ring.dtype.element_ty  # type: ignore[attr-defined]
    across, skips = tl.arange(0, width), tl.arange(0, skip_width)
    x = tl.full((LANES, width), 0, tl.float32)
    for channel in tl.static_range(channels):
        token = tl.load(state.recent + stream * channels + channel, live, 0)
        x += tl.load(weights.embedding + (channel * (vocab + 1) + token[:, None]) * width + across[None, :])
    ring = state.ring + stream[:, None] * (slots * width) + across[None, :]
    skip = tl.full((LANES, skip_width), 0, tl.float32)
    for layer in tl.range(layers, num_stages=stages if block == width else 1):
        first = tl.load(weights.offsets + layer)
        period = tl.load(weights.offsets + layer + 1) - first
        delayed = tl.load(ring + (first + (place + 1) % period) * width, live[:, None], 0.0)
        present = x.to(operand)
        tl.store(ring + (first + place % period) * width, present, live[:, None])
        residual = tl.full((LANES, width), 0, tl.float32)
        for start in tl.range(0, width, block, num_stages=stages):
            part = start + tl.arange(0, block)
            signal = gate_input(weights.gates, delayed, present, 2 * layer * width + part, width)
            opening = gate_input(weights.gates, delayed, present, (2 * layer + 1) * width + part, width)
            if bias_width:
                cell, inside = 2 * layer * bias_width + part[None, :], live[:, None] & (part[None, :] < bias_width)
                signal += between(biases + cell, following + cell, share, inside)
                opening += between(biases + cell + bias_width, following + cell + bias_width, share, inside)
            gated = ((2 * sigmoid(2 * signal) - 1) * sigmoid(opening)).to(operand)
            tile = tl.load(weights.residuals.weight + (layer * width + across[None, :]) * width + part[:, None])
            residual = product(gated, tile, residual)
            tile = tl.load(weights.skip.weight + (skips[None, :] * layers + layer) * width + part[:, None])
            skip = product(gated, tile, skip)
        x += scaled(residual, weights.residuals, layer * width + across[None, :])
    features = relu(scaled(skip, weights.skip, skips[None, :]))
    tl.store(state.features + stream[:, None] * skip_width + skips[None, :], features.to(operand), live[:, None])


@triton.jit
def gate_input(
    gates: Matrix, delayed: tl.tensor, present: tl.tensor, outputs: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    tile = gates.weight + outputs[None, :] * (2 * width) + tl.arange(0, width)[:, None]
    total = product(delayed, tl.load(tile), tl.full((LANES, outputs.shape[0]), 0, tl.float32))
    return scaled(product(present, tl.load(tile + width), total), gates, outputs[None, :])


@triton.jit
def between(first: tl.tensor, second: tl.tensor, share: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return (1 - share) * tl.load(first, inside, 0.0) + share * tl.load(second, tl.where(inside, share, 0.0) > 0, 0.0)


@triton.jit
def head_layer(matrix: Matrix, x: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    tile = tl.load(matrix.weight + outputs[None, :] * x.shape[1] + tl.arange(0, x.shape[1])[:, None])
    return scaled(product(x, tile, tl.full((LANES, outputs.shape[0]), 0, tl.float32)), matrix, outputs[None, :])


@triton.jit
def run_head(
    weights: Weights,
    state: State,
    params: tl.tensor,
    stream: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    vocab: tl.constexpr,
    size: tl.constexpr,
    outputs: tl.constexpr,
    channels: tl.constexpr,
    skip_width: tl.constexpr,
    block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """`params` for `channel`, from `state.features`."""
    cells = stream[:, None] * skip_width + tl.arange(0, skip_width)[None, :]
    features = tl.load(state.features + cells, live[:, None], 0.0)
    for start in tl.range(0, skip_width, block, num_stages=stages):
        part = start + tl.arange(0, block)
        hidden = head_layer(weights.hidden, features, channel * skip_width + part)
        for earlier in tl.static_range(channels - 1):  # the weight is zero for channels that are still to come
            token = tl.load(state.recent + stream * channels + earlier, live, 0)
            weight = tl.load(weights.earlier + (channel * channels + earlier) * skip_width + part)
            hidden += (token.to(tl.float32) * (2 / (vocab - 1)) - 1)[:, None] * weight[None, :]
        target = state.hidden + stream[:, None] * skip_width + part[None, :]
        tl.store(target, relu(hidden).to(features.dtype), live[:, None])
    tl.debug_barrier()
    inputs = tl.load(state.hidden + cells, live[:, None], 0.0)
    for start in tl.range(0, outputs, block, num_stages=stages):
        part = start + tl.arange(0, block)
        result = head_layer(weights.output, inputs, channel * outputs + part)
        tl.store(params + stream[:, None] * size + part[None, :], result, live[:, None] & (part[None, :] < size))


@triton.jit(do_not_specialize=["record_stride", "frames", "origin", "hop", "rows", "first", "last", "position"])
def sample(
    weights: Weights,
    state: State,
    chunk: Chunk,
    record: tl.tensor,
    record_stride: tl.tensor,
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
    head_block: tl.constexpr,
    draw_block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Steps `first` up to `last` of `chunk`. The first is token `position` of the clip, or of the image's row.

    `biases` is (streams, frames, layers, 2 x bias_width), with a frame every `hop` places from place `origin`.
    """
    lane, own = tl.arange(0, LANES), LANES // twins
    row = (tl.program_id(0) * own + lane % own).to(tl.int64)
    stream, live = row + lane // own * rows, row < rows
    step = first
    while step < last:
        place, channel = (position + step - first) // channels, (position + step - first) % channels
        if channel == 0:
            frame = tl.minimum((place - origin) // hop, frames - 1)
            share = ((place - origin) % hop).to(tl.float32) / hop
            now = biases + (stream[:, None] * frames + frame) * (2 * layers * bias_width)
            following = now + tl.minimum(1, frames - 1 - frame) * (2 * layers * bias_width)
            run_stack(
                weights, state, now, following, share, stream, live, place,
                vocab, channels, layers, slots, width, skip_width, bias_width, block, stages,
            )  # fmt: skip
        tl.debug_barrier()
        run_head(
            weights, state, chunk.params, stream, live, channel,
            vocab, size, outputs, channels, skip_width, head_block, stages,
        )  # fmt: skip
        tl.debug_barrier()
        target = record + step.to(tl.int64) * record_stride
        token = draw(chunk, target, row, stream, live, rows, step, vocab, size, mixture, twins == 2, draw_block)
        tl.store(state.recent + stream * channels + channel, token, live)
        tl.debug_barrier()
        step += 1
