"""A trained VQ-VAE as a codec: an image or a clip becomes its codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from armodels.codecs.base import Codec, Decoder, GridDecoder, Kind
from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.core.float32 import full_float32
from armodels.models.vqvae import VQVAE, VQVAEConfig

if TYPE_CHECKING:
    from armodels.codecs.audio import AudioCodec
    from armodels.codecs.image import ImageCodec

BATCH_VALUES = 1 << 18  # signal values that go through the VQ-VAE at once


@dataclass(frozen=True)
class VQCodec(Codec):
    name = "vq"
    signal: "ImageCodec | AudioCodec"
    """The codec of the pixels or samples that the VQ-VAE shortens."""
    autoencoder: VQVAE

    @classmethod
    def untrained(cls, signal: Codec, config: VQVAEConfig) -> "VQCodec":
        rows, columns, channels = signal.domain.grid or (256, 256, 1)  # audio fits any factor, and gets the largest
        factor = config.factor or (4 if max(rows, columns) <= 64 else 8 if max(rows, columns) <= 128 else 16)
        config = config.model_copy(update={"factor": factor})
        if rows % factor or columns % factor:
            raise UserError(
                f"Images of {rows}x{columns} don't divide by the VQ-VAE's factor of {factor}. "
                "Change data.image_size or the factor."
            )
        return cls(cast("ImageCodec | AudioCodec", signal), VQVAE(config, channels, signal.kind == "audio").eval())

    @classmethod
    def restored(cls, signal: Codec, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> "VQCodec":
        with torch.random.fork_rng([]):  # loading mustn't move the caller's random state
            codec = cls.untrained(signal, VQVAEConfig.parse(config))
        codec.autoencoder.load_state_dict(weights)
        return codec

    def state(self) -> dict[str, Any]:
        weights = {name: weight.cpu().contiguous() for name, weight in self.autoencoder.state_dict().items()}
        config = self.autoencoder.config.model_dump()
        return {"name": self.name, "signal": self.signal.state(), "config": config, "weights": weights}

    @property
    def kind(self) -> Kind:
        return self.signal.kind

    @property
    def factor(self) -> int:
        return self.autoencoder.factor

    @property
    def expansion(self) -> int:
        grid = self.signal.domain.grid
        return self.factor**2 * grid[2] if grid else self.factor

    @property
    def sample_rate(self) -> int:
        return self.signal.sample_rate

    @property
    def tokens_per_second(self) -> float:
        return self.sample_rate / self.factor

    @property
    def domain(self) -> Domain:
        grid = self.signal.domain.grid
        return Domain(
            self.autoencoder.quantizer.size, grid=grid and (grid[0] // self.factor, grid[1] // self.factor, 1)
        )

    def describe(self) -> str:
        grid = self.domain.grid
        shape = f"{grid[0]}x{grid[1]} codes" if grid else f"one code for {self.factor} samples,"
        return f"{self.signal.describe()}, as {shape} out of {self.domain.vocab:,}"

    def padded_signal(self, tokens: Tensor) -> Tensor:
        """(batch, length) tokens of `signal` as the VQ-VAE's input. Silence fills out a clip's last code."""
        signal = self.signal.to_signal(tokens)
        return F.pad(signal, (0, -signal.shape[-1] % self.factor))

    @torch.no_grad()
    def compress(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """The codes of rows of `signal`'s tokens."""
        codes: list[Tensor] = []
        for batch in self._batches(rows):
            signal = self.padded_signal(batch)
            parts = self._in_blocks(signal, self.factor, 1, lambda block: self.autoencoder.quantize(block).codes)
            codes.extend(parts.flatten(1))
        return codes

    @torch.no_grad()
    def expand(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """Rows of `signal`'s tokens from their codes."""
        grid, length = self.domain.grid, self.domain.length
        tokens: list[Tensor] = []
        for batch in self._batches([F.pad(row, (0, length - len(row))) for row in rows] if length else rows):
            codes = batch.view(len(batch), grid[0] if grid else 1, grid[1] if grid else batch.shape[1])
            if not codes.numel():
                tokens.extend(batch)
                continue
            tokens.extend(self.signal.from_signal(self._in_blocks(codes, 1, self.factor, self.autoencoder.decode)))
        return tokens

    def _batches(self, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        length = self.signal.domain.length
        if length is None or not rows:
            return [row[None] for row in rows]
        return torch.stack(list(rows)).split(max(1, BATCH_VALUES // length))

    def _in_blocks(self, x: Tensor, unit_in: int, unit_out: int, apply: Any) -> Tensor:
        """`apply` along the last axis in overlapping blocks, so a long clip takes no more memory than a short one."""
        device, margin = next(self.autoencoder.parameters()).device, self.autoencoder.margin
        parts = []
        block = BATCH_VALUES // self.factor
        for start in range(0, x.shape[-1] // unit_in, block):
            lead = min(start, margin)
            with full_float32(device):
                result = apply(x[..., (start - lead) * unit_in : (start + block + margin) * unit_in].to(device))
            parts.append(result[..., lead * unit_out : (lead + block) * unit_out].cpu())
        return torch.cat(parts, dim=-1) if parts else torch.zeros(len(x), 0, dtype=torch.long)

    def encode(self, value: Any) -> Tensor:
        return self.encode_corpus([value], training=False)[0]

    def encode_corpus(self, values: Sequence[Any], training: bool) -> list[Tensor]:
        return self.compress(self.signal.encode_corpus(values, training=False))

    def decode(self, tokens: Tensor) -> Tensor:
        return self.decode_rows([tokens])[0]

    def decode_rows(self, rows: Sequence[Tensor]) -> list[Any]:
        return self.signal.decode_rows(self.expand(rows))

    def decoder(self) -> Decoder:
        return GridDecoder(self) if self.kind == "image" else OverlapDecoder(self)


class OverlapDecoder(Decoder):
    """Gives out a code's samples once the codes after it, which they depend on, have arrived."""

    def __init__(self, codec: VQCodec) -> None:
        self.codec, self.codes = codec, torch.zeros(0, dtype=torch.long)
        self.done = 0  # codes at the front that are kept only as context

    def push(self, tokens: Tensor, final: bool = False) -> Tensor:
        margin, factor = self.codec.autoencoder.margin, self.codec.factor
        codes = torch.cat([self.codes, tokens])
        ready = len(codes) if final else max(self.done, len(codes) - margin)
        piece = self.codec.decode(codes)[self.done * factor : ready * factor]
        self.codes, self.done = codes[max(0, ready - margin) :], min(ready, margin)
        return piece
