"""Running PixelCNN: the vertical stack once for each row of the image, then the gated-stack kernel along it."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from armodels.core.condition import Condition
from armodels.kernels.cpu import gated
from armodels.kernels.cpu.compiler import inlined, kernel
from armodels.kernels.cpu.draw import Chunk
from armodels.kernels.cpu.maths import ONE, ZERO, add, copy, gate
from armodels.kernels.cpu.matrix import SET, Affine, Matrices, aligned, array, multiply, pack, padded
from armodels.kernels.cpu.runner import Runner, given
from armodels.kernels.cpu.team import DONE, claim, finish, portion, team_size, together
from armodels.kernels.cpu.threads import Calls
from armodels.kernels.cpu.tile import TILE_ROWS
from armodels.models.pixelcnn import PixelCNN


class Weights(NamedTuple):
    horizontal: gated.Weights
    vertical: Matrices
    """Each layer's convolution, then its link."""
    embedding: gated.Embedding
    """Of three pixels side by side, as if they were the channels of one."""


class Above(NamedTuple):
    """The vertical stack's state."""

    pixels: np.ndarray
    """(images, (columns + 2) x channels): the latest row, with no token at either end."""
    labels: np.ndarray
    """(images, 2 x layers, 2 x width), or of width 0."""
    ring: np.ndarray
    """(images, reach, columns, width)"""
    biases: np.ndarray
    """(images, columns, layers, padded 2 x width), for the horizontal stack."""
    v: np.ndarray
    patches: np.ndarray
    """(columns, 2 x 3 x width): what the convolution sees at each column."""
    inner: np.ndarray


@inlined
def embed_columns(weights: Weights, above: Above, image: int, row: int, first: int, last: int) -> None:
    channels = above.pixels.shape[1] // (len(above.v) + 2)
    for column in range(first, last):
        x = above.v[column]
        if row:
            copy(weights.embedding.bias, x)
            gated.embed(weights.embedding, above.pixels[image][column * channels : (column + 3) * channels], x)
        else:
            x[:] = ZERO


@inlined
def convolve(weights: Weights, above: Above, layer: int, past: np.ndarray, first: int, last: int) -> None:
    columns, width = above.v.shape
    dilation = weights.horizontal.offsets[layer + 1] - weights.horizontal.offsets[layer]
    for column in range(first, last):
        for tap in range(6):
            source, patch = column + (tap % 3 - 1) * dilation, above.patches[column][tap * width :][:width]
            if 0 <= source < columns:
                copy(past[source] if tap < 3 else above.v[source], patch)
            else:
                patch[:] = ZERO
    multiply(weights.vertical, 2 * layer, above.patches[first:last], above.inner[first:last], SET)


@inlined
def link(weights: Weights, above: Above, image: int, layer: int, past: np.ndarray, first: int, last: int) -> None:
    """Finish the layer, and pass its output to the horizontal stack."""
    labels, labelled, width = above.labels[image], above.labels.shape[2], above.v.shape[1]
    for column in range(first, last):
        inner, opening, x = above.inner[column], above.inner[column][width:], above.v[column]
        copy(x, past[column])
        add(labels[2 * layer], ONE, inner[:labelled])
        for index in range(width):
            x[index] += gate(inner[index], opening[index])
    multiply(weights.vertical, 2 * layer + 1, above.v[first:last], above.biases[image, first:last, layer], SET)
    for column in range(first, last):
        add(labels[2 * layer + 1], ONE, above.biases[image, column, layer][:labelled])


@kernel("PixelCNN row")
def begin_row(weights: Weights, above: Above, row: int, board: np.ndarray, member: int) -> None:
    """`above.biases` for `row`, from the row before it. A team shares the columns."""
    offsets, clock = weights.horizontal.offsets, 0
    for image in range(len(above.pixels)):
        for stage in range(-1, 2 * (len(offsets) - 1)):  # the embedding, then two for each layer
            layer, clock = max(0, stage // 2), clock + 1
            past = above.ring[image, offsets[layer] + row % (offsets[layer + 1] - offsets[layer])]
            share = claim(board, member, clock)
            while share != DONE:
                first, last = portion(len(above.v), share, len(board))
                if stage < 0:
                    embed_columns(weights, above, image, row, first, last)
                elif stage % 2 == 0:
                    convolve(weights, above, layer, past, first, last)
                else:
                    link(weights, above, image, layer, past, first, last)
                finish(board, share, clock)
                share = claim(board, member, clock)


class PixelCNNRunner(Runner):
    def __init__(
        self, network: PixelCNN, weights: Weights, prefix: Tensor, condition: Condition, length: int, threads: int
    ) -> None:
        self.weights, self.unread, self.position, self.threads = weights, array(prefix), 0, threads
        images, layers, width = len(prefix), network.config.layers, network.config.width
        self.nothing, columns, channels = network.domain.vocab, network.columns, network.channels
        self.state = gated.new_state(weights.horizontal, prefix.new_zeros(images, channels), network.head.size)
        labels = torch.zeros(images, 0) if network.labels is None else network.labels.of(condition, images)
        self.above = Above(
            pixels=np.full((images, (columns + 2) * channels), self.nothing, np.int64),
            labels=array(labels.unflatten(1, (2 * layers, -1))),
            ring=aligned(images, network.stack.reach, columns, width),
            biases=aligned(images, columns, layers, padded(2 * width)),
            v=aligned(columns, width),
            patches=aligned(columns, 6 * width),
            inner=aligned(columns, padded(2 * width)),
        )
        self.row_team = team_size(threads, columns // TILE_ROWS, 2 * columns * width * width)
        self.row = self.above.pixels[:, channels:-channels]

    @staticmethod
    def pack(network: PixelCNN, bits: int) -> Weights:
        levels, channels = array(F.pad(network.levels.table, (0, 0, 0, 1))), network.channels
        left = rearrange(network.embed_left.weight, "w (c f) -> c f w", c=channels)
        above = rearrange(network.embed_above.weight, "w (c f) 1 tap -> (tap c) f w", c=channels)
        layers = []
        for convolution, linear in zip(map(Affine.of, network.vertical), map(Affine.of, network.links), strict=True):
            layers += [convolution._replace(weight=rearrange(convolution.weight, "o i h w -> o (h w i)")), linear]
        from_left = gated.Embedding(levels, array(left), aligned(network.config.width))
        return Weights(
            gated.pack_stack(network.stack, network.head, from_left, bits),
            pack(layers, bits),
            gated.Embedding(levels, array(above), array(network.embed_above.get_parameter("bias"))),
        )

    @staticmethod
    def row_bytes(network: PixelCNN, length: int) -> int:
        return (network.columns + 1) * gated.row_bytes(network.stack, network.config.width)

    def calls(self, chunk: Chunk) -> Calls:
        biases, twins = gated.Biases(self.above.biases, 0, 1), len(self.row) // len(chunk.tokens)
        for part in (given(self.unread, chunk), chunk):
            first = 0
            while first < part.tokens.shape[1]:
                row, along = divmod(self.position, self.row.shape[1])
                if along == 0:
                    together(begin_row, (self.weights, self.above, row), self.row_team)
                    self.state.ring.fill(0)
                    self.state.recent.fill(self.nothing)
                steps = min(part.tokens.shape[1] - first, self.row.shape[1] - along)
                gated.run(
                    self.weights.horizontal, self.state, biases, part, range(first, first + steps), along, self.threads
                )
                self.row[:, along : along + steps] = np.tile(part.tokens[:, first : first + steps], (twins, 1))
                first, self.position = first + steps, self.position + steps
                yield
        self.unread = self.unread[:, :0]
