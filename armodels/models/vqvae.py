"""The VQ-VAE (van den Oord et al., 2017): a signal to a short grid of codes, and back.

    signal -> strided convolutions -> residual blocks -> quantiser -> residual blocks -> upsampling -> signal

Signals are (batch, channels, rows, columns), in -1..1. Audio is one row, and is shortened along it alone.
"""

from itertools import pairwise
from typing import Annotated, Literal

import torch
from einops.layers.torch import Rearrange
from pydantic import Field
from torch import Tensor, nn

from armodels.core.options import Options
from armodels.models.quantizers import Codebook, FiniteScalar, Quantized, Quantizer


class VQVAEConfig(Options):
    factor: Literal[2, 4, 8, 16] | None = None
    """How many times shorter each side of an image, or a clip, becomes. By default 16 for audio; for images 4, or
    more if that leaves over 16 codes a side."""
    layers: int = Field(2, ge=0)
    """Residual blocks in the encoder, and again in the decoder."""
    width: int = Field(64, ge=4)
    quantizer: Literal["ema", "fsq"] = "ema"
    """A codebook of moving averages, or finite scalar quantisation."""
    codes: int = Field(512, ge=2, le=65536)
    """Size of the ema codebook."""
    code_width: int = Field(16, ge=1)
    decay: float = Field(0.95, gt=0, lt=1)
    """Of the codebook's moving averages."""
    levels: list[Annotated[int, Field(ge=2)]] = Field([8, 8, 8], min_length=1)
    """Levels of each fsq dimension. Their product is the number of codes."""
    commitment: float = Field(0.25, ge=0)
    """Weight of the loss that keeps the encoder near its codes."""
    perceptual: float = Field(0.0, ge=0)
    """Weight of a perceptual loss on images, which downloads a ResNet-18. Try 0.1."""


class Residual(nn.Module):
    def __init__(self, width: int, kernel: tuple[int, int], dilation: int) -> None:
        super().__init__()
        wide = nn.Conv2d(width, width, kernel, padding="same", dilation=(1, dilation))
        self.branch = nn.Sequential(nn.SiLU(), wide, nn.SiLU(), nn.Conv2d(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class VQVAE(nn.Module):
    def __init__(self, config: VQVAEConfig, channels: int, audio: bool) -> None:
        super().__init__()
        assert config.factor is not None
        self.config, self.factor = config, config.factor
        self.quantizer: Quantizer = (
            Codebook(config.codes, config.code_width, config.decay)
            if config.quantizer == "ema"
            else FiniteScalar(config.levels)
        )
        tall = 1 if audio else 2
        kernel = (2 * tall - 1, 3)
        dilations = [3 ** (layer % 3) if audio else 1 for layer in range(config.layers)]
        halvings = config.factor.bit_length() - 1
        # Narrower where the signal is still large, since that is where the time goes.
        widths = [channels, *(max(config.width >> level, min(32, config.width)) for level in reversed(range(halvings)))]
        self.margin = 4 + sum(dilations)
        """Codes to each side that a sample depends on, at most."""

        self.encoder = nn.Sequential()
        for narrow, wide in pairwise(widths):
            self.encoder.extend([nn.Conv2d(narrow, wide, (tall**2, 4), (tall, 2), (tall - 1, 1)), nn.SiLU()])
        self.encoder.pop(-1)
        self.encoder.extend(Residual(config.width, kernel, dilation) for dilation in dilations)
        self.encoder.extend([nn.SiLU(), nn.Conv2d(config.width, self.quantizer.width, 1)])

        self.decoder = nn.Sequential(nn.Conv2d(self.quantizer.width, config.width, kernel, padding="same"))
        self.decoder.extend(Residual(config.width, kernel, dilation) for dilation in dilations)
        for narrow, wide in reversed(list(pairwise(widths))):
            unfold = Rearrange("b (i j c) h w -> b c (h i) (w j)", i=tall, j=2)
            self.decoder.extend([nn.SiLU(), nn.Conv2d(wide, narrow * tall * 2, kernel, padding="same"), unfold])

    def quantize(self, signal: Tensor, counted: Tensor | None = None) -> Quantized:
        z = self.encoder(signal.contiguous(memory_format=torch.channels_last))
        return self.quantizer(z.permute(0, 2, 3, 1), counted)

    def forward(self, signal: Tensor, counted: Tensor | None = None) -> tuple[Tensor, Quantized]:
        """The reconstruction, and its codes. `counted` (batch, code rows, code columns) is false over padding."""
        quantized = self.quantize(signal, counted)
        return self.decoder(quantized.vectors.permute(0, 3, 1, 2)), quantized

    def decode(self, codes: Tensor) -> Tensor:
        return self.decoder(self.quantizer.vectors(codes).permute(0, 3, 1, 2))
