"""The width of the weights when sampling. Every engine gets the same rounded weights, so they draw the same tokens."""

import copy
from itertools import chain
from typing import Literal

import torch
from torch import nn

from armodels.core.heads import LinearHead
from armodels.core.network import Network
from armodels.kernels.rounding import quantise
from armodels.models.pixelcnn import PixelCNN
from armodels.models.transformer import Transformer
from armodels.models.wavenet import WaveNet
from armodels.sampling.derived import derived, is_hooked

Precision = Literal[32, 16, 8]

# The matrices that are read whole for every token. Narrowing the others, such as embeddings, would gain nothing.
STREAMED = {
    Transformer: ("blocks.", "head"),
    WaveNet: ("stack.", "head.hidden.", "head.output."),
    PixelCNN: ("stack.", "head.hidden.", "head.output.", "vertical.", "links."),
}


def rounded(network: Network, precision: int) -> Network:
    """`network`, still in fp32, with matrices that hold only what `precision` bits can. It shares the other weights."""
    prefixes = next((names for kind, names in STREAMED.items() if isinstance(network, kind)), ())
    if precision == 32 or not prefixes or any(map(is_hooked, network.modules())):
        return network
    return derived(network, ("rounded", precision), lambda: _round(network, prefixes, precision))


@torch.no_grad()
def _round(network: Network, prefixes: tuple[str, ...], precision: int) -> Network:
    network = copy.deepcopy(network, {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())})
    for name, module in network.named_modules():
        if name.startswith(prefixes) and type(module) in (nn.Linear, nn.Conv2d, LinearHead):
            weight = module.get_parameter("weight")
            values, scale = quantise(weight.flatten(1).float(), precision)
            module.weight = nn.Parameter((values * scale).reshape(weight.shape).to(weight.dtype), requires_grad=False)
    return network
