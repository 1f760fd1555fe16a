"""Preparing a gated stack for its kernel: padding and packing it, choosing tiles, and launching."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from einops import rearrange
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from armodels.core.distributions import LogisticMixture
from armodels.core.heads import ValueHead
from armodels.kernels.gpu import gated
from armodels.kernels.gpu.matrix import SMALLEST_TILE, Matrix, operand_type, pack, tile_size
from armodels.kernels.gpu.runner import Runner, shared_memory
from armodels.models.gated import GatedConfig

WIDEST, WIDEST_SKIP = 256, 512  # a program holds whole activations in its registers
TALLEST = 256
DRAW_BLOCK = 256


class Tiles(NamedTuple):
    block: int
    """Gates computed at once."""
    depth: int
    """Inputs that the layers after the stack take at once."""
    stages: int
    """Tiles of weights that are in shared memory at once, being used or on their way."""


def fitting_tiles(config: GatedConfig, operand: torch.dtype, shared: int) -> Iterator[Tiles]:
    """Those that should fit in `shared` bytes, best first: loads ahead of their use matter more than size."""
    width, skip_width = tile_size(config.width), tile_size(config.skip_width)
    # Without tensor cores a product is unrolled in full, and large ones overflow the registers.
    sizes = (64, 32, SMALLEST_TILE) if operand == torch.float16 else (SMALLEST_TILE,)
    for stages in (3, 2, 1):
        for size in sizes:
            block, depth = min(size, width), min(size, width, skip_width)
            biases = 4 * SMALLEST_TILE * block * torch.float32.itemsize
            stack = (5 * block + 2 * SMALLEST_TILE) * width * operand.itemsize + biases
            head = (min(TALLEST, skip_width) + SMALLEST_TILE) * depth * operand.itemsize
            if stages * max(stack, head) <= shared:
                yield Tiles(block, depth, stages)


def padded(x: Tensor, *shape: int) -> Tensor:
    """`x`, with zeros after it along every axis."""
    return F.pad(x, [side for have, want in zip(x.shape[::-1], shape[::-1], strict=True) for side in (0, want - have)])


def pack_stack(network: Any, embedding: Tensor, bits: int) -> tuple[gated.Weights, torch.dtype]:
    """`embedding` is (channels, vocab + 1, width). Also gives the type that products multiply."""
    stack, head, config, operand = network.stack, network.head, network.config, operand_type(network.head, bits)
    assert isinstance(head, ValueHead)
    width, skip_width, layers = tile_size(config.width), tile_size(config.skip_width), config.layers

    def joined(linears: Iterable[nn.Module], count: int, outputs: tuple[int, int], inputs: tuple[int, int]) -> Matrix:
        """`count` layers, one above another. Both axes of each are (parts, padded size of a part)."""
        weight, bias = embedding.new_zeros(count, *outputs, *inputs), embedding.new_zeros(count, *outputs)
        for index, linear in enumerate(linears):
            parts = linear.get_parameter("weight").unflatten(1, (inputs[0], -1)).unflatten(0, (outputs[0], -1))
            weight[index] = padded(parts, *outputs, *inputs)
            bias[index] = padded(linear.get_parameter("bias").view(outputs[0], -1), *outputs)
        return pack(weight.view(bias.numel(), -1), bias.flatten(), bits, operand)

    earlier = embedding.new_zeros(head.channels, head.channels, skip_width)
    for channel, linear in enumerate(head.earlier, 1):
        earlier[channel] = padded(linear.get_parameter("weight").T, head.channels, skip_width)
    offsets = [offset + layer for layer, offset in enumerate(stack.offsets)]
    outputs = triton.cdiv(head.size, min(TALLEST, skip_width)) * min(TALLEST, skip_width)
    gates = joined(stack.gates, layers, (2, width), (2, width))
    in_runs = partial(rearrange, pattern="(l two runs run) ... -> (l runs two run) ...", l=layers, two=2)
    weights = gated.Weights(
        embedding=padded(embedding, *embedding.shape[:2], width).contiguous(),
        gates=Matrix(*(in_runs(part, run=gated.RUN.value).contiguous() for part in gates)),
        residuals=joined(stack.residuals, layers, (1, width), (1, width)),
        skip=joined([stack.skip], 1, (1, skip_width), (layers, width)),
        hidden=joined(head.hidden, head.channels, (1, skip_width), (1, skip_width)),
        output=joined(head.output, head.channels, (1, outputs), (1, skip_width)),
        earlier=earlier,
        offsets=torch.tensor(offsets, dtype=torch.int32, device=embedding.device),
    )
    return weights, operand


class StackRunner(Runner):
    def __init__(self, network: Any, weights: Any, rows: int, twins: int, penalised: bool, length: int) -> None:
        packed, operand = weights
        super().__init__(network, packed, rows, twins, penalised, length)
        config, head, zeros = network.config, network.head, self.feed.tokens.new_zeros
        width, skip_width = tile_size(config.width), tile_size(config.skip_width)
        slots = network.stack.reach + config.layers
        self.position, self.bias_width = 0, config.width
        self.state = gated.State(
            recent=zeros(self.streams, head.channels),
            ring=zeros(self.streams, slots, width, dtype=operand),
            gated=zeros(self.streams, config.layers * width, dtype=operand),
            features=zeros(self.streams, skip_width, dtype=operand),
            hidden=zeros(self.streams, skip_width, dtype=operand),
        )
        self.tiles = list(fitting_tiles(config, operand, shared_memory(network.device)))
        self.constants = {
            "vocab": head.vocab,
            "size": head.size,
            "outputs": len(packed.output.weight) // head.channels,
            "mixture": head.family is LogisticMixture,
            "twins": twins,
            "channels": head.channels,
            "layers": config.layers,
            "slots": slots,
            "width": width,
            "skip_width": skip_width,
            "height": min(TALLEST, skip_width),
            "draw_block": min(DRAW_BLOCK, tile_size(head.size)),
        }

    @staticmethod
    def refusal(network: Any) -> str | None:
        config = network.config
        if config.width > WIDEST or config.skip_width > WIDEST_SKIP:
            return f"its GPU kernel takes a width up to {WIDEST} and a skip_width up to {WIDEST_SKIP}"
        if not any(fitting_tiles(config, torch.float32, shared_memory(network.device))):
            return "its tiles don't fit in this GPU's shared memory"
        return None

    def launch(
        self, first: int, last: int, position: int, record: Tensor | None, biases: Tensor | None, origin: int, hop: int
    ) -> None:
        """As `gated.sample`."""
        arguments = (
            self.state,
            self.chunk,
            *((self.latest, 0) if record is None else (record, self.rows)),
            *((self.latest, 1) if biases is None else (biases.contiguous(), biases.shape[1])),
            origin,
            hop,
            self.rows,
            first,
            last,
            position,
        )
        weights, width, height = self.weights, self.constants["width"], self.constants["height"]
        matrices = (weights.gates, weights.residuals, weights.skip, weights.hidden, weights.output)
        while True:
            tiles = self.tiles[0]
            shapes = [[2 * tiles.block, width], [width, tiles.block], *[[height, tiles.depth]] * 3]
            try:
                gated.sample[(triton.cdiv(self.streams, SMALLEST_TILE),)](
                    weights,
                    *map(TensorDescriptor.from_tensor, (matrix.weight for matrix in matrices), shapes),
                    *arguments,
                    bias_width=0 if biases is None else self.bias_width,
                    **self.constants,
                    **tiles._asdict(),
                    num_warps=4,
                    num_stages=1,  # only the loops that ask for it load ahead
                )
                return
            except triton.OutOfResources:  # another version of Triton may lay shared memory out otherwise
                if len(self.tiles) == 1:
                    raise
                del self.tiles[0]
