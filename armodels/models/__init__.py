"""The networks, by the names that configs and checkpoints use."""

from collections.abc import Mapping
from typing import Any

from armodels.core.domain import Domain
from armodels.core.errors import UserError, unknown
from armodels.core.network import Network
from armodels.models.ngram import NGram
from armodels.models.nnlm import NNLM
from armodels.models.outside import import_class
from armodels.models.pixelcnn import PixelCNN
from armodels.models.recurrent import LSTM, RNN
from armodels.models.transformer import Transformer
from armodels.models.wavenet import WaveNet

OUTSIDE = "outside:"
NETWORKS: dict[str, type[Network]] = {
    "transformer": Transformer,
    "pixelcnn": PixelCNN,
    "wavenet": WaveNet,
    "ngram": NGram,
    "nnlm": NNLM,
    "rnn": RNN,
    "lstm": LSTM,
}


_trusted: dict[str, type[Network]] = {}


def trust(network: "str | type[Network]") -> str:
    """Make a class that the user has named available to configs and checkpoints. Gives the name that they use."""
    kind = import_class(network) if isinstance(network, str) else network
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise UserError("network must be a subclass of Network, or name one as FILE.py:Class.")
    _trusted[OUTSIDE + kind.__name__] = kind
    return OUTSIDE + kind.__name__


def network_class(name: str) -> type[Network]:
    """Only a look-up: a name that comes from a file never causes an import."""
    if name.startswith(OUTSIDE) and name not in _trusted:
        own = name.removeprefix(OUTSIDE)
        raise UserError(f"This model needs the class {own}, which isn't part of armodels. Pass network=FILE.py:{own}.")
    if name not in NETWORKS | _trusted:
        raise unknown("network", name, NETWORKS)
    return (NETWORKS | _trusted)[name]


def network_name(network: Network) -> str:
    # FSDP swaps a module's class for a subclass of its own.
    own = next(kind for kind in type(network).__mro__ if not kind.__module__.startswith(("torch.", "abc")))
    return next((name for name, kind in NETWORKS.items() if own is kind), OUTSIDE + own.__name__)


def build(name: str, options: Mapping[str, Any], domain: Domain) -> Network:
    kind = network_class(name)
    return kind(kind.Config.parse(options, "model."), domain)
