"""The Transformer's blocks, its head and the draw, as one loop over time that a team of threads runs together."""

from typing import NamedTuple

import numpy as np

from armodels.kernels.cpu.attention import Heads, Memory, attend, normalise, remember
from armodels.kernels.cpu.compiler import inlined, kernel
from armodels.kernels.cpu.draw import Chunk, draw
from armodels.kernels.cpu.maths import ONE, ZERO, add, copy, f32, gelu, gelu_tanh, sigmoid, total
from armodels.kernels.cpu.matrix import ADD, SET, Matrices, multiply_part
from armodels.kernels.cpu.team import DONE, claim, finish, portion
from armodels.kernels.cpu.tile import PANEL

ACTIVATIONS = ("swiglu", "gelu", "gelu_tanh")
SWIGLU, GELU, GELU_TANH = range(3)
QUERY_KEY_VALUE, ATTEND, OUTPUT, UP, DOWN = range(5)  # a block's stages
STAGES = 5


class Weights(NamedTuple):
    matrices: Matrices
    """Each block's four, then the head."""
    embedding: np.ndarray
    positions: np.ndarray
    """(context, width), or of width 0."""
    gains: np.ndarray
    """(2 x layers + 1, width) of the norms."""
    shifts: np.ndarray
    """The same for LayerNorm's biases. Of width 0 for RMSNorm."""
    heads: Heads
    activation: int


class State(NamedTuple):
    """An item is one place of one row. Items are in order of row, then of place."""

    inputs: np.ndarray
    """(rows, slots + 1): the window's inputs."""
    labels: np.ndarray
    """(rows, width), or of width 0."""
    memory: Memory
    x: np.ndarray
    normed: np.ndarray
    """(shares, items, width). Each share normalises for itself, which is quicker than another stage."""
    qkv: np.ndarray
    mixed: np.ndarray
    up: np.ndarray
    hidden: np.ndarray
    logits: np.ndarray
    scratch: np.ndarray


@inlined
def embed(weights: Weights, state: State, first: int, last: int, place: int, count: int) -> None:
    for item in range(first, last):
        row, slot, x = item // count, place + item % count, state.x[item]
        copy(weights.embedding[state.inputs[row, slot]], x[: weights.embedding.shape[1]])
        add(weights.positions[slot], ONE, x[: weights.positions.shape[1]])
        add(state.labels[row], ONE, x[: state.labels.shape[1]])


@inlined
def apply_norm(weights: Weights, state: State, norm: int, result: np.ndarray) -> None:
    shift = weights.shifts[norm]
    for item in range(len(result)):
        mean = total(state.x[item][: len(shift)]) / f32(len(shift)) if len(shift) else ZERO
        normalise(state.x[item], mean, weights.heads.eps, weights.gains[norm], result[item])
        add(shift, ONE, result[item][: len(shift)])


@inlined
def multiply_share(
    matrices: Matrices, index: int, share: int, shares: int, x: np.ndarray, y: np.ndarray, add: int
) -> None:
    first, last = portion(matrices.table[index, 2], share, shares)
    multiply_part(matrices, index, first, last, x, y, add)


@inlined
def widen(weights: Weights, state: State, matrix: int, share: int, shares: int, x: np.ndarray) -> None:
    """The feed-forward layer's first half. With SwiGLU, each panel of gates is followed by its values."""
    parts = 2 if weights.activation == SWIGLU else 1
    first, last = portion(weights.matrices.table[matrix, 2] // parts, share, shares)
    for panel in range(first, last):
        multiply_part(weights.matrices, matrix, panel * parts, (panel + 1) * parts, x, state.up, SET)
        for item in range(len(x)):
            up, hidden = state.up[item][panel * parts * PANEL :], state.hidden[item][panel * PANEL :][:PANEL]
            if weights.activation == SWIGLU:
                values = up[PANEL:]
                for index in range(len(hidden)):
                    hidden[index] = up[index] * sigmoid(up[index]) * values[index]
            elif weights.activation == GELU:
                for index in range(len(hidden)):
                    hidden[index] = gelu(up[index])
            else:
                for index in range(len(hidden)):
                    hidden[index] = gelu_tanh(up[index])


@inlined
def run_block(weights: Weights, state: State, layer: int, stage: int, share: int, place: int, count: int) -> None:
    """One share of one stage. Past the last block, the first stage is the head's."""
    shares, rows, heads = len(state.normed), len(state.inputs), weights.heads
    items, matrix = rows * count, 4 * layer + max(0, stage - 1)
    if stage == ATTEND:
        first, last = portion(rows * heads.keys, share, shares)
        for group in range(first, last):
            start = group // heads.keys * count
            qkv = state.qkv[start : start + count]
            remember(heads, state.memory, layer, group, share, qkv, place)
            attend(heads, state.memory, layer, group, share, qkv, place, state.mixed[start:])
    elif stage in (OUTPUT, DOWN):
        multiply_share(
            weights.matrices,
            matrix,
            share,
            shares,
            (state.mixed if stage == OUTPUT else state.hidden)[:items],
            state.x,
            ADD,
        )
    else:
        x = state.normed[share][:items]
        apply_norm(weights, state, 2 * layer + (stage == UP), x)
        if stage == UP:
            widen(weights, state, matrix, share, shares, x)
        else:
            multiply_share(
                weights.matrices, matrix, share, shares, x, state.qkv if layer < len(heads.gains) else state.logits, SET
            )


@kernel("Transformer")
def run(
    weights: Weights,
    state: State,
    chunk: Chunk,
    place: int,
    count: int,
    first: int,
    last: int,
    board: np.ndarray,
    member: int,
) -> None:
    """Read `count` inputs from `place`. Then, with a count of 1, settle steps `first` up to `last` of `chunk`."""
    layers, rows, shares, drawing = len(weights.heads.gains), len(chunk.tokens), len(board), last > first
    # The embedding, the blocks, the head and the draw. To read is to stop at the last block's keys and values.
    stages = layers * STAGES + 2 if drawing else (layers - 1) * STAGES + ATTEND + 1
    clock = 0
    for step in range(first, max(last, first + 1)):
        for stage in range(-1, stages):
            clock += 1
            share = claim(board, member, clock)
            while share != DONE:
                if stage < 0:
                    start, stop = portion(len(state.inputs) * count, share, shares)
                    embed(weights, state, start, stop, place, count)
                elif stage <= layers * STAGES:
                    run_block(weights, state, stage // STAGES, stage % STAGES, share, place, count)
                else:
                    start, stop = portion(rows, share, shares)
                    for row in range(start, stop):
                        token = draw(chunk, row, step, state.logits, state.scratch[share])
                        for twin in range(row, len(state.inputs), rows):
                            state.inputs[twin, place + 1] = token
                finish(board, share, clock)
                share = claim(board, member, clock)
        place += 1
