"""Running a Transformer on its kernel: packing it, reading prompts in blocks, and sliding the window."""

import numpy as np
import torch
from torch import Tensor, nn

from armodels.core.condition import Condition
from armodels.core.windows import window_start
from armodels.kernels.cpu import blocks
from armodels.kernels.cpu.attention import Heads, new_memory
from armodels.kernels.cpu.draw import Chunk
from armodels.kernels.cpu.matrix import Affine, aligned, array, pack, padded
from armodels.kernels.cpu.runner import CALL_WORK, Runner
from armodels.kernels.cpu.team import team_size, together
from armodels.kernels.cpu.threads import Calls
from armodels.kernels.cpu.tile import PANEL, TILE_ROWS
from armodels.models.transformer import Transformer

MOST_ITEMS = 16 * TILE_ROWS  # places that go through the weights at once, and still stay in the cache


def stacked(norms: list[nn.Module], name: str) -> np.ndarray:
    """(norms, width), or of width 0 if they have no such parameter."""
    return array(torch.stack([getattr(norm, name, torch.zeros(0)) for norm in norms]))


def work(weights: blocks.Weights) -> int:
    """Multiplications for one token."""
    return int(weights.matrices.table[:, 1] @ weights.matrices.table[:, 2]) * PANEL


def items_at_once(each: int) -> int:
    """How many items of `each` multiplications go into one call, in whole tiles."""
    return min(MOST_ITEMS, max(1, int(CALL_WORK / (each * TILE_ROWS))) * TILE_ROWS)


class TransformerRunner(Runner):
    shares_rows = True

    def __init__(
        self,
        network: Transformer,
        weights: blocks.Weights,
        prefix: Tensor,
        condition: Condition,
        length: int,
        threads: int,
    ) -> None:
        config, rows = network.config, len(prefix)
        self.weights, (self.context, self.overlap) = weights, network.windows()
        if not network.domain.first_given:
            prefix = torch.cat([network._first(prefix, condition)[:, None], prefix], dim=1)
        prefix = prefix[:, window_start(prefix.shape[1] - 1, self.context, self.overlap) :]
        self.held, self.read = prefix.shape[1], 0  # inputs in the window, and those of them in the cache
        longest_read = max(self.held, self.overlap if length >= self.context else 0)
        attention = 2 * config.layers * config.heads * config.head_size * longest_read
        self.block = max(1, min(items_at_once(work(weights) + attention) // rows, longest_read))
        self.steps = max(1, int(CALL_WORK / (work(weights) * max(rows, TILE_ROWS))))
        shares = team_size(threads, rows * padded(config.width) // PANEL, rows * work(weights) // config.layers)
        slots, items, heads = min(self.context, length + 1), rows * self.block, weights.heads
        self.state = blocks.State(
            inputs=np.zeros((rows, slots + 1), np.int64),
            labels=array(torch.zeros(rows, 0) if network.labels is None else network.labels.of(condition, rows)),
            memory=new_memory(heads, rows, slots, shares),
            x=aligned(items, padded(config.width)),
            normed=aligned(shares, items, config.width),
            qkv=aligned(items, padded((heads.queries + 2 * heads.keys) * heads.size)),
            mixed=aligned(items, heads.queries * heads.size),
            up=aligned(items, 2 * padded(config.hidden_size)),
            hidden=aligned(items, padded(config.hidden_size)),
            logits=aligned(rows, padded(network.head.size)),
            scratch=aligned(shares, padded(network.head.size)),
        )
        self.state.inputs[:, : self.held] = array(prefix)

    @staticmethod
    def pack(network: Transformer, bits: int) -> blocks.Weights:
        config, layers, norms, head_norms = network.config, [], [], []
        for block in network.blocks:
            part = block.get_submodule
            layers += [Affine.of(part("attention.query_key_value")), Affine.of(part("attention.output"))]
            layers += [Affine.of(part("feed_forward.up"), parts=2 if config.activation == "swiglu" else 1)]
            layers += [Affine.of(part("feed_forward.down"))]
            norms += [part("attention_norm"), part("feed_forward_norm")]
            head_norms += [getattr(part("attention"), name) for name in ("query_norm", "key_norm")]
        layers.append(Affine(network.head.get_parameter("weight")[: network.head.size]))
        gains = stacked(head_norms, "weight").reshape(config.layers, 2, config.head_size * config.qk_norm)
        rotations = torch.zeros(2, network.context, 0) if network.rotations is None else network.rotations
        eps = np.float32(config.norm_eps)
        return blocks.Weights(
            matrices=pack(layers, bits),
            embedding=array(network.embedding.weight),
            positions=array(torch.zeros(network.context, 0) if network.positions is None else network.positions.weight),
            gains=stacked([*norms, network.norm], "weight"),
            shifts=stacked([*norms, network.norm], "bias"),
            heads=Heads(config.heads, config.key_heads, config.head_size, eps, gains, array(rotations)),  # type: ignore[arg-type]
            activation=blocks.ACTIVATIONS.index(config.activation),
        )

    @staticmethod
    def row_bytes(network: Transformer, length: int) -> int:
        config, slots = network.config, min(network.context, length + 1)
        keys, values = padded(slots) * config.head_size, slots * padded(config.head_size)
        return 4 * config.layers * config.key_heads * (keys + values)

    @staticmethod
    def group_size(weights: blocks.Weights) -> int:
        return items_at_once(work(weights))

    def calls(self, chunk: Chunk) -> Calls:
        first, inputs = 0, self.state.inputs
        while first < chunk.tokens.shape[1]:
            if self.held > self.context:
                inputs[:, : self.overlap + 1] = inputs[:, self.context - self.overlap : self.held]
                self.held, self.read = self.overlap + 1, 0
            if count := min(self.block, self.held - 1 - self.read):
                self._run(chunk, count, first, first)
                self.read += count
            else:
                steps = min(self.steps, chunk.tokens.shape[1] - first, inputs.shape[1] - self.held)
                self._run(chunk, 1, first, first + steps)
                first, self.read, self.held = first + steps, self.read + steps, self.held + steps
            yield

    def _run(self, chunk: Chunk, count: int, first: int, last: int) -> None:
        arguments = (self.weights, self.state, chunk, self.read, count, first, last)
        together(blocks.run, arguments, len(self.state.normed))
