"""The networks, by the names that configs and checkpoints use."""

from collections.abc import Mapping
from typing import Any

from armodels.core.domain import Domain
from armodels.core.errors import unknown
from armodels.core.network import Network
from armodels.models.ngram import NGram
from armodels.models.nnlm import NNLM
from armodels.models.pixelcnn import PixelCNN
from armodels.models.recurrent import LSTM, RNN
from armodels.models.transformer import Transformer
from armodels.models.wavenet import WaveNet

NETWORKS: dict[str, type[Network]] = {
    "transformer": Transformer,
    "pixelcnn": PixelCNN,
    "wavenet": WaveNet,
    "ngram": NGram,
    "nnlm": NNLM,
    "rnn": RNN,
    "lstm": LSTM,
}


def network_class(name: str) -> type[Network]:
    if name not in NETWORKS:
        raise unknown("network", name, NETWORKS)
    return NETWORKS[name]


def network_name(network: Network) -> str:
    return next(name for name, kind in NETWORKS.items() if isinstance(network, kind))


def build(name: str, options: Mapping[str, Any], domain: Domain) -> Network:
    kind = network_class(name)
    return kind(kind.Config.parse(options, "model."), domain)
