"""What `model=NAME` means: a network, the data that it reads, and its `model.*` options."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import Field

from armodels.codecs.base import Kind
from armodels.core.errors import UserError, unknown
from armodels.core.options import Options
from armodels.datasets.settings import Location
from armodels.models import OUTSIDE, network_class
from armodels.models.pixelcnn import PixelCNNConfig
from armodels.models.transformer import TransformerConfig
from armodels.models.vqvae import VQVAEConfig
from armodels.models.wavenet import WaveNetConfig


class Conditioning(Options):
    conditional: bool = False
    """Condition on classes or speakers: sub-folder names, an array of labels, or a named data set's own."""
    label_dropout: float = Field(0.1, ge=0, lt=1)
    """The share of training rows shown without their label, which guidance needs."""


class PixelCNNOptions(Conditioning, PixelCNNConfig):
    pass


class WaveNetOptions(Conditioning, WaveNetConfig):
    pass


class PriorOptions(Conditioning, TransformerConfig):
    tokenizer: Location | None = None
    """A trained VQ-VAE's run folder. Without one, a VQ-VAE is trained first, into the run's tokenizer/ folder."""
    vqvae: VQVAEConfig = Field(default_factory=VQVAEConfig)
    vqvae_share: float = Field(0.4, gt=0, lt=1)
    """The share of `trainer.max_time` that the VQ-VAE gets. `trainer.max_steps` applies to each stage."""


@dataclass(frozen=True)
class Family:
    network: str | None
    """None for the VQ-VAE, which is a codec."""
    kinds: tuple[Kind, ...]
    options: type[Options]

    @property
    def quantised(self) -> bool:
        return self.options in (PriorOptions, VQVAEConfig)

    def network_options(self, options: Options) -> dict[str, Any]:
        return options.model_dump(include=set(network_class(self.network or "").Config.model_fields))


FAMILIES = {
    "transformer": Family("transformer", ("text",), TransformerConfig),
    "pixelcnn": Family("pixelcnn", ("image",), PixelCNNOptions),
    "wavenet": Family("wavenet", ("audio",), WaveNetOptions),
    "vqvae": Family(None, ("image", "audio"), VQVAEConfig),
    "vq_transformer": Family("transformer", ("image", "audio"), PriorOptions),
    "ngram": Family("ngram", ("text", "audio"), network_class("ngram").Config),
    **{name: Family(name, ("text",), network_class(name).Config) for name in ("nnlm", "rnn", "lstm")},
}


@cache
def _conditioned(config: type[Options]) -> type[Options]:
    return type(config.__name__, (Conditioning, config), {"__module__": __name__})


def family_of(name: str) -> Family:
    if name.startswith(OUTSIDE):
        kind = network_class(name)
        if not (kinds := getattr(kind, "kinds", None)):
            raise UserError(f'{kind.__name__} must say what it reads, as in kinds = ("image",).')
        return Family(
            name, tuple(kinds), _conditioned(kind.Config) if getattr(kind, "takes_labels", False) else kind.Config
        )
    if name not in FAMILIES:
        raise unknown("model", name, FAMILIES)
    return FAMILIES[name]
