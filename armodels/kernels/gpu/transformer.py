"""Running a Transformer on its kernels: packing it, reading prompts in blocks, and sliding the window."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from armodels.core.condition import Condition
from armodels.core.windows import window_start
from armodels.kernels.gpu import blocks
from armodels.kernels.gpu.graphs import Graphs
from armodels.kernels.gpu.linear import Norm, linear
from armodels.kernels.gpu.matrix import Matrix, operand_type, pack, tile_size
from armodels.kernels.gpu.overlap import overlaps
from armodels.kernels.gpu.runner import Runner
from armodels.models.transformer import Transformer

MOST_ITEMS = 2048  # inputs of a prompt that go through the weights at once
ATTENTION_TILE = 8192
DRAW_BLOCK = 8192
WIDEST, WIDEST_HEAD = 1 << 15, 512  # a program holds a whole row of each


class Layer(NamedTuple):
    query_key_value: Matrix
    output: Matrix
    up: Matrix
    down: Matrix


class Weights(NamedTuple):
    """The matrices. Embeddings and norms are read from the network itself."""

    layers: list[Layer]
    head: Matrix
    operand: torch.dtype


def weight_of(module: Any) -> Tensor | None:
    return None if module is None else module.weight.contiguous()


class TransformerRunner(Runner):
    def __init__(
        self, network: Transformer, weights: Weights, rows: int, twins: int, penalised: bool, length: int
    ) -> None:
        super().__init__(network, weights, rows, twins, penalised, length)
        config, streams, self.slots = network.config, self.streams, network.slots(length)
        self.block = max(1, min(self.slots, MOST_ITEMS // streams))
        self.held = self.read = 0  # inputs in the window, and those of them in the memory
        floats = self.feed.noise.new_zeros
        operands, items = partial(floats, dtype=weights.operand), streams * self.block
        self.inputs, self.slot = self.feed.tokens.new_zeros(streams, self.slots + 1), self.feed.tokens.new_zeros(())
        self.labels = None if network.labels is None else floats(streams, config.width)
        self.memory = [operands(streams, config.key_heads, self.slots, 2, config.head_size) for _ in weights.layers]
        self.x, self.normed = floats(items, config.width), operands(items, config.width)
        self.projected = floats(items, (config.heads + 2 * config.key_heads) * config.head_size)
        self.mixed, self.hidden = operands(items, config.heads * config.head_size), operands(items, config.hidden_size)
        self.graphs, self.early = Graphs(network.device), overlaps(network.device)

    @staticmethod
    def pack(network: Transformer, bits: int) -> Weights:
        operand = operand_type(network.head, bits)
        names = ("attention.query_key_value", "attention.output", "feed_forward.up", "feed_forward.down")
        parts: list[list[Any]] = [[block.get_submodule(name) for name in names] for block in network.blocks]
        layers = [Layer(*(pack(part.weight, part.bias, bits, operand) for part in layer)) for layer in parts]
        head = network.head.get_parameter("weight")[: network.head.size]
        return Weights(layers, pack(head, None, bits, operand), operand)

    @staticmethod
    def refusal(network: Transformer) -> str | None:
        config = network.config
        if max(config.width, config.hidden_size, config.heads * config.head_size) > WIDEST:
            return f"its GPU kernels take layers up to {WIDEST:,} wide"
        return f"its GPU kernels take heads up to {WIDEST_HEAD} wide" if config.head_size > WIDEST_HEAD else None

    @staticmethod
    def size_for(network: Any, length: int) -> int:
        return network.slots(length)

    def begin(self, network: Transformer, prefix: Tensor, condition: Condition) -> Tensor:
        if not network.domain.first_given:
            prefix = torch.cat([network._first(prefix, condition)[:, None], prefix], dim=1)
        prefix = prefix[:, window_start(prefix.shape[1] - 1, *network.windows()) :]
        self.held, self.read = prefix.shape[1], 0
        self.inputs[:, : self.held] = prefix
        self.slot.zero_()
        if self.labels is not None and network.labels is not None:
            self.labels.copy_(network.labels.of(condition, self.streams))
        return prefix[:, :0]

    def run(self, network: Transformer, steps: int, record: Tensor | None) -> None:
        (context, overlap), step = network.windows(), partial(self._step, network)
        for index in range(steps):
            if self.held > context:
                self.inputs[:, : overlap + 1] = self.inputs[:, context - overlap : self.held].clone()
                self.held, self.read = overlap + 1, 0
                self.slot.zero_()
            while count := min(self.block, self.held - 1 - self.read):
                self._read(network, count)
                self.slot += count
                self.read += count
            self.graphs.run("step", step)
            self.held, self.read = self.held + 1, self.read + 1
            if record is not None:
                record[index] = self.latest

    def _step(self, network: Transformer) -> None:
        vocab, block = network.head.vocab, min(DRAW_BLOCK, tile_size(network.head.vocab))
        linear(self._read(network, 1), self._norm(network.norm), self.weights.head, self.chunk.params, "set")
        blocks.draw_inputs[(self.rows,)](
            self.chunk, self.latest, self.inputs, self.slot, self.feed.step, self.rows, self.inputs.stride(0),
            vocab, self.twins, block, launch_pdl=self.early, num_warps=min(32, max(1, block // 256)), num_stages=1,
        )  # fmt: skip
        blocks.move_on[(1,)](self.slot, self.feed.step, launch_pdl=self.early, num_warps=1)

    def _read(self, network: Any, count: int) -> Tensor:
        """Take each stream's next `count` inputs through the blocks."""
        config, items = network.config, self.streams * count
        x, projected, mixed, hidden = (part[:items] for part in (self.x, self.projected, self.mixed, self.hidden))
        blocks.embed[(items,)](
            self.inputs, weight_of(network.embedding), weight_of(network.positions), self.labels, x, self.slot, count,
            self.inputs.stride(0), config.width, tile_size(config.width), launch_pdl=self.early,
        )  # fmt: skip
        span = tile_size(config.head_size)
        for block, layer, memory in zip(network.blocks, self.weights.layers, self.memory, strict=True):
            linear(x, self._norm(block.attention_norm), layer.query_key_value, projected, "set")
            for stores, mixes in [(1, 1)] if count == 1 else [(1, 0), (0, 1)]:
                blocks.attend[items, config.heads](
                    projected, weight_of(block.attention.query_norm), weight_of(block.attention.key_norm),
                    network.rotations, memory, mixed, self.slot, count, self.slots, stores, mixes, config.norm_eps,
                    network.context, config.heads, config.key_heads, config.head_size, span, ATTENTION_TILE // span,
                    launch_pdl=self.early, num_warps=8,
                )  # fmt: skip
            linear(mixed, None, layer.output, x, "add")
            linear(x, self._norm(block.feed_forward_norm), layer.up, hidden, config.activation)
            linear(hidden, None, layer.down, x, "add")
        return x

    def _norm(self, module: Any) -> Norm:
        return Norm(module.weight, getattr(module, "bias", None), module.eps, self.normed)
