"""Running WaveNet on the gated-stack kernel."""

import numpy as np
import torch
from torch import Tensor

from armodels.core.condition import Condition
from armodels.kernels.cpu import gated
from armodels.kernels.cpu.draw import Chunk
from armodels.kernels.cpu.matrix import array
from armodels.kernels.cpu.runner import CALL_WORK, Runner, given
from armodels.kernels.cpu.threads import Calls
from armodels.models.wavenet import WaveNet

NO_FRAMES = np.empty((0, 0, 0, 0), np.float32)


class WaveNetRunner(Runner):
    def __init__(
        self, network: WaveNet, weights: gated.Weights, prefix: Tensor, condition: Condition, length: int, threads: int
    ) -> None:
        self.network, self.weights, self.condition, self.threads = network, weights, condition, threads
        self.position = max(0, prefix.shape[1] - network.stack.reach)  # a long prompt's beginning can't matter
        self.unread = array(prefix[:, self.position :])
        recent = prefix[:, self.position - 1] if self.position else network._first(prefix, condition)
        self.state = gated.new_state(weights, recent[:, None], network.head.size)

    @staticmethod
    def pack(network: WaveNet, bits: int) -> gated.Weights:
        layer = network.embedding
        embedding = gated.Embedding(array(network.levels.table), array(layer.weight.T[None]), array(layer.bias))
        return gated.pack_stack(network.stack, network.head, embedding, bits)

    @staticmethod
    def row_bytes(network: WaveNet, length: int) -> int:
        return gated.row_bytes(network.stack, network.config.width)

    def calls(self, chunk: Chunk) -> Calls:
        rows, hop = len(self.state.recent), self.network.domain.hop
        steps = max(1, int(CALL_WORK / (rows * len(self.weights.matrices.data))))
        for part in (given(self.unread, chunk), chunk):
            for first in range(0, part.tokens.shape[1], steps):
                last = min(first + steps, part.tokens.shape[1])
                with torch.no_grad():
                    frames = self.network.frame_biases(
                        self.condition, rows, self.position, self.position + last - first
                    )
                biases = gated.Biases(
                    NO_FRAMES if frames is None else array(frames.float()), self.position // hop * hop, hop
                )
                gated.run(self.weights, self.state, biases, part, range(first, last), self.position, self.threads)
                self.position += last - first
                yield
        self.unread = self.unread[:, :0]
