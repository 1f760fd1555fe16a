"""The original single-stack PixelCNN (van den Oord et al., 2016), as a network from outside armodels.

x x x      Each 3 x 3 convolution is masked like this. The first also hides its centre, o.
x o .      Stacked, they never see a wedge above and to the right: the blind spot.
. . .
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from armodels.core.condition import Condition
from armodels.core.domain import Domain
from armodels.core.heads import ValueHead
from armodels.core.network import Network
from armodels.core.options import Options


class MaskedConv(nn.Conv2d):
    mask: Tensor

    def __init__(self, inputs: int, outputs: int, sees_centre: bool) -> None:
        super().__init__(inputs, outputs, 3, padding=1)
        self.register_buffer("mask", torch.arange(9).view(3, 3) < 4 + sees_centre, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=1)


class OriginalPixelCNN(Network):
    kinds = ("image",)

    class Config(Options):
        layers: int = 5
        width: int = 32

    def __init__(self, config: Config, domain: Domain) -> None:
        super().__init__(config, domain)
        self.rows, self.columns, self.channels = domain.grid
        self.first = MaskedConv(self.channels, config.width, sees_centre=False)
        self.rest = nn.ModuleList(MaskedConv(config.width, config.width, True) for _ in range(config.layers - 1))
        self.head = ValueHead(config.width, domain.vocab, self.channels, "categorical", mixtures=0)

    def features(self, tokens: Tensor, condition: Condition) -> Tensor:
        """(batch, pixels, width). `tokens` may stop short of a whole image."""
        whole = F.pad(tokens, (0, self.domain.length - tokens.shape[1])).to(self.dtype) / (self.domain.vocab - 1)
        x = self.first(rearrange(whole * 2 - 1, "b (h w c) -> b c h w", h=self.rows, c=self.channels))
        for layer in self.rest:
            x = x + layer(F.gelu(x))
        return rearrange(x, "b c h w -> b (h w) c")[:, : tokens.shape[1] // self.channels]

    def sees(self, position: int) -> Tensor:
        """What one would hope: every earlier pixel within `layers` rows and columns."""
        here, earlier = position // self.channels, torch.arange(position) // self.channels
        up, across = here // self.columns - earlier // self.columns, here % self.columns - earlier % self.columns
        return torch.maximum(up, across.abs()) <= self.config.layers
