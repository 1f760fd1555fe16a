"""Running PixelCNN: for each row of the image, its own vertical stack as a graph, then the kernel along the row."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armodels.core.condition import NO_LABEL, Condition
from armodels.kernels.gpu.graphs import Graphs
from armodels.kernels.gpu.stack import StackRunner, pack_stack
from armodels.models.pixelcnn import PixelCNN


class PixelCNNRunner(StackRunner):
    def __init__(self, network: PixelCNN, weights: Any, rows: int, twins: int, penalised: bool, length: int) -> None:
        super().__init__(network, weights, rows, twins, penalised, length)
        self.label, self.row = self.feed.tokens.new_zeros(self.streams), self.feed.tokens.new_zeros(())
        self.cache = network.new_cache(self.streams, length, Condition(self.label))
        self.graphs = Graphs(network.device)

    @staticmethod
    def pack(network: PixelCNN, bits: int) -> Any:
        weight = network.embed_left.weight.unflatten(1, (network.channels, -1))
        return pack_stack(network, torch.einsum("vf,wcf->cvw", F.pad(network.levels.table, (0, 0, 0, 1)), weight), bits)

    def begin(self, network: PixelCNN, prefix: Tensor, condition: Condition) -> Tensor:
        self.label[:] = NO_LABEL if condition.label is None else condition.label
        self.cache.above.zero_()
        self.cache.row.zero_()
        self.position, row_length = 0, network.columns * network.channels
        for row in range(prefix.shape[1] // row_length):  # whole rows need only the vertical stack
            self._begin_row(network, row)
            self.cache.row.copy_(prefix[:, self.position : self.position + row_length].view_as(self.cache.row))
            self.position += row_length
        return prefix[:, self.position :]

    def _begin_row(self, network: PixelCNN, row: int) -> None:
        self.row.fill_(row)
        self.graphs.run("row", partial(network.begin_row, self.cache, self.row))
        self.state.ring.zero_()
        self.state.recent.fill_(network.domain.vocab)

    def run(self, network: PixelCNN, steps: int, record: Tensor | None) -> None:
        first, pixels = 0, self.cache.row.view(self.twins, self.rows, -1)
        while first < steps:
            row, along = divmod(self.position, pixels.shape[2])
            if along == 0:
                self._begin_row(network, row)
            count = min(steps - first, pixels.shape[2] - along)
            self.launch(first, first + count, along, record, self.cache.biases, 0, 1)
            # A failed draw leaves -1, which is reported after the chunk, and mustn't be looked up before then.
            pixels[:, :, along : along + count] = self.feed.tokens[first : first + count].T.clamp(min=0)
            first, self.position = first + count, self.position + count
