"""The width of the weights when sampling. Every engine gets the same rounded weights, so they draw the same tokens."""

import copy
from typing import Literal

import torch

from armodels.core.network import Network

Precision = Literal[32, 16]


@torch.no_grad()
def rounded(network: Network, precision: Precision) -> Network:
    """A copy of `network`, still in fp32, whose matrices hold only values that `precision` bits can store."""
    if precision == 32 or next(network.parameters(), None) is None:
        return network
    network = copy.deepcopy(network)
    for weight in network.parameters():
        if weight.ndim > 1:
            weight.copy_(weight.half())
    return network
