"""Running WaveNet on the gated-stack kernel."""

from typing import Any

from torch import Tensor

from armodels.core.condition import Condition
from armodels.kernels.gpu.stack import StackRunner, pack_stack
from armodels.models.wavenet import WaveNet


class WaveNetRunner(StackRunner):
    @staticmethod
    def pack(network: WaveNet, bits: int) -> Any:
        return pack_stack(network, network.embedding(network.levels.table)[None], bits)

    def begin(self, network: WaveNet, prefix: Tensor, condition: Condition) -> Tensor:
        self.condition = condition
        self.position = max(0, prefix.shape[1] - network.stack.reach)  # a long prompt's beginning can't matter
        self.state.recent[:, 0] = prefix[:, self.position - 1] if self.position else network._first(prefix, condition)
        self.state.ring.zero_()
        return prefix[:, self.position :]

    def run(self, network: WaveNet, steps: int, record: Tensor | None) -> None:
        position, hop = self.position, network.domain.hop
        biases = network.frame_biases(self.condition, self.streams, position, position + steps)
        self.launch(0, steps, position, record, biases, position // hop * hop, hop)
        self.position += steps
