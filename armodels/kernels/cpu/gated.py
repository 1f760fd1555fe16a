"""The gated stack, its head and the draw, as one loop over time. It serves WaveNet, and each row of PixelCNN."""

from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from armodels.core.heads import Head, ValueHead
from armodels.kernels.cpu.compiler import inlined, kernel
from armodels.kernels.cpu.draw import Chunk, draw
from armodels.kernels.cpu.maths import ONE, add, copy, f32, gate, relu
from armodels.kernels.cpu.matrix import ADD, SET, Affine, Matrices, aligned, array, multiply, pack, padded
from armodels.kernels.cpu.team import DONE, claim, finish, team_size, together
from armodels.models.gated import GatedStack

BATCHED_TAPS = 8
PARTS = 3


class Embedding(NamedTuple):
    """bias + the sum over channels of levels[token] x weight[channel]."""

    levels: np.ndarray
    """(vocab + 1, features). The last is zeros, and stands for no token."""
    weight: np.ndarray
    """(channels, features, width)"""
    bias: np.ndarray


class Weights(NamedTuple):
    matrices: Matrices
    """Each layer's delayed tap. Then the layers' present taps and residuals in turn. Then the skip's parts, and
    the head's two for each channel."""
    embedding: Embedding
    offsets: np.ndarray
    """(layers + 1,): where each layer's slots start in the ring."""
    parts: np.ndarray
    """The first layer of each part of the stack, and the number of layers."""
    earlier: np.ndarray
    """(channels, channels, skip_width): what a channel's head takes from the value of each channel before it."""


class State(NamedTuple):
    recent: np.ndarray
    """(rows, channels): each channel's latest token."""
    ring: np.ndarray
    """(slots x rows, width)"""
    inner: np.ndarray
    """(layers, places x rows, padded 2 x width): the gates' inputs, for this place and perhaps the next few."""
    x: np.ndarray
    gated: np.ndarray
    """(rows, layers x width)"""
    features: np.ndarray
    hidden: np.ndarray
    params: np.ndarray
    scratch: np.ndarray


class Biases(NamedTuple):
    """Conditioning on the gates, joined by straight lines."""

    frames: np.ndarray
    """(rows, frames, layers, at least 2 x width). No frames is no conditioning, and one is the same for all time."""
    first: int
    """The place of the first frame."""
    hop: int


def pack_stack(stack: GatedStack, head: Head, embedding: Embedding, bits: int) -> Weights:
    assert isinstance(head, ValueHead)
    width, gates = len(embedding.bias), [Affine.of(layer) for layer in stack.gates]
    layers = [layer._replace(inputs=slice(width)) for layer in gates]
    for layer, residual in zip_longest(gates, stack.residuals):
        layers.append(layer._replace(inputs=slice(width, None), bias=None))
        layers += [] if residual is None else [Affine.of(residual)]
    skip, parts = Affine.of(stack.skip), sorted({len(gates) * part // PARTS for part in range(PARTS + 1)})
    for first, last in pairwise(parts):
        layers.append(skip._replace(inputs=slice(first * width, last * width), bias=None if first else skip.bias))
    layers += [Affine.of(layer) for pair in zip(head.hidden, head.output, strict=True) for layer in pair]
    earlier = torch.zeros(head.channels, head.channels, stack.skip.out_features)
    for channel, linear in enumerate(head.earlier, 1):
        earlier[channel, :channel] = linear.get_parameter("weight").detach().T
    return Weights(
        pack(layers, bits), embedding, np.array(stack.offsets, np.int64), np.array(parts, np.int64), array(earlier)
    )


def row_bytes(stack: GatedStack, width: int) -> int:
    return 4 * (stack.reach * width + len(stack.dilations) * (padded(2 * width) + width))


def new_state(weights: Weights, recent: Tensor, size: int) -> State:
    """For rows that have seen only `recent`, and a head of `size` parameters."""
    rows, width, skip_width = len(recent), len(weights.embedding.bias), weights.earlier.shape[2]
    layers = len(weights.offsets) - 1
    return State(
        recent=array(recent).copy(),
        ring=aligned(weights.offsets[-1] * rows, width),
        inner=aligned(layers, max(1, BATCHED_TAPS // rows) * rows, padded(2 * width)),
        x=aligned(rows, padded(width)),
        gated=aligned(rows, layers * width),
        features=aligned(rows, padded(skip_width)),
        hidden=aligned(rows, padded(skip_width)),
        params=aligned(rows, padded(size)),
        scratch=aligned(size),
    )


@inlined
def embed(embedding: Embedding, tokens: np.ndarray, x: np.ndarray) -> None:
    """Add the embedding of one step's `tokens`, but for its bias, to `x`."""
    for channel in range(len(tokens)):
        for feature in range(embedding.levels.shape[1]):
            add(embedding.weight[channel, feature], embedding.levels[tokens[channel], feature], x)


@inlined
def read_past(weights: Weights, state: State, place: int) -> None:
    """Start each layer's gates from its delayed tap.

    Those inputs are known `dilation` places early, so a few rows take several places through one load of the weights.
    """
    rows = len(state.recent)
    places = state.inner.shape[1] // rows
    for layer in range(len(state.inner)):
        dilation = weights.offsets[layer + 1] - weights.offsets[layer]
        phase = place % dilation
        if phase % places == 0:
            first, count = weights.offsets[layer] + phase, min(places, dilation - phase)
            inputs = state.ring[first * rows : (first + count) * rows]
            multiply(weights.matrices, layer, inputs, state.inner[layer], SET)


@inlined
def run_layers(weights: Weights, state: State, biases: Biases, place: int, part: int) -> None:
    """One part of `state.gated` at `place`. The first starts from `state.recent`."""
    rows, width, layers = len(state.recent), len(weights.embedding.bias), len(state.inner)
    places, last_frame = state.inner.shape[1] // rows, biases.frames.shape[1] - 1
    frame = min((place - biases.first) // biases.hop, last_frame)
    share = f32((place - biases.first) % biases.hop) / f32(biases.hop)
    for row in range(rows if part == 0 else 0):
        copy(weights.embedding.bias, state.x[row][:width])
        embed(weights.embedding, state.recent[row], state.x[row][:width])
    for layer in range(weights.parts[part], weights.parts[part + 1]):
        phase, matrix = place % (weights.offsets[layer + 1] - weights.offsets[layer]), layers + 2 * layer
        inners = state.inner[layer][phase % places * rows :]
        multiply(weights.matrices, matrix, state.x, inners, ADD)
        for row in range(rows):
            copy(state.x[row], state.ring[(weights.offsets[layer] + phase) * rows + row])
            inner = inners[row][: 2 * width]
            if frame >= 0:
                add(biases.frames[row, frame, layer], ONE - share, inner)
                if share > 0:
                    add(biases.frames[row, min(frame + 1, last_frame), layer], share, inner)
            opening, gated = inner[width:], state.gated[row][layer * width :]
            for index in range(width):
                gated[index] = gate(inner[index], opening[index])
        if layer < layers - 1:
            multiply(weights.matrices, matrix + 1, state.gated[:, layer * width :], state.x, ADD)


@inlined
def settle(weights: Weights, state: State, chunk: Chunk, step: int, channel: int) -> None:
    """One token for each row, from `state.features`."""
    matrix, rows = len(weights.matrices.table) - 2 * (state.recent.shape[1] - channel), len(state.recent)
    for row in range(rows):
        relu(state.features[row])
    multiply(weights.matrices, matrix, state.features, state.hidden, SET)
    for row in range(rows):
        hidden = state.hidden[row][: weights.earlier.shape[2]]
        for earlier in range(channel):
            value = f32(2 * state.recent[row, earlier] / (chunk.rules.vocab - 1) - 1)
            add(weights.earlier[channel, earlier], value, hidden)
        relu(hidden)
    multiply(weights.matrices, matrix + 1, state.hidden, state.params, SET)
    for row in range(len(chunk.tokens)):
        token = draw(chunk, row, step, state.params, state.scratch)
        for twin in range(row, rows, len(chunk.tokens)):
            state.recent[twin, channel] = token


@kernel("gated-stack")
def sample(
    weights: Weights,
    state: State,
    biases: Biases,
    chunk: Chunk,
    first: int,
    last: int,
    position: int,
    board: np.ndarray,
    member: int,
) -> None:
    """Steps `first` up to `last` of `chunk`. The first is token `position` of the clip, or of the image's row.

    The layers can only run one after another, so a second thread follows them with the skip product, a part behind:

        first    layers 0 | layers 1 | layers 2 | next delayed taps | head, draw
        second            | skip 0   | skip 1   | skip 2            |
    """
    channels, parts, clock = state.recent.shape[1], len(weights.parts) - 1, 0
    if member == 0 and position % channels == 0:
        read_past(weights, state, position // channels)
    for step in range(first, last):
        place, channel = divmod(position + step - first, channels)
        for stage in range(parts + 1 if channel == 0 else 0):
            clock += 1
            share = claim(board, member, clock)
            while share != DONE:
                if share == 0 and stage < parts:
                    run_layers(weights, state, biases, place, stage)
                elif share == 0:
                    read_past(weights, state, place + 1)
                if share == len(board) - 1 and stage > 0:
                    gated = state.gated[:, weights.parts[stage - 1] * len(weights.embedding.bias) :]
                    matrix = 3 * len(state.inner) + stage - 2
                    multiply(weights.matrices, matrix, gated, state.features, ADD if stage > 1 else SET)
                finish(board, share, clock)
                share = claim(board, member, clock)
        if member == 0:
            settle(weights, state, chunk, step, channel)


def run(
    weights: Weights, state: State, biases: Biases, chunk: Chunk, steps: range, position: int, threads: int
) -> None:
    members = team_size(threads, 2, state.gated.size * state.features.shape[1])
    together(sample, (weights, state, biases, chunk, steps.start, steps.stop, position), members)
