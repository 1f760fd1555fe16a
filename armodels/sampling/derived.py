"""Things made from a network's weights, kept for as long as the network lives and its weights stay the same."""

from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn

Made = TypeVar("Made")
SPOT_CHECKS = 16

_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, dict[Hashable, Any]]] = WeakKeyDictionary()


def _stamp(tensor: Tensor) -> Hashable:
    """PyTorch counts edits in place, but not those through `.data` or NumPy, so some values are compared as well."""
    version = None if tensor.is_inference() else tensor._version
    values = b""
    if tensor.is_cpu and tensor.element_size() >= 4:
        flat = tensor.detach().numpy().flat
        values = flat[:: len(flat) // SPOT_CHECKS | 1].tobytes()
    return tensor.data_ptr(), tensor.shape, version, values


def derived(network: nn.Module, key: Hashable, make: Callable[[], Made]) -> Made:
    """`make()`, or what it gave last time. The result mustn't refer to `network` itself."""
    own = (chain(module._parameters.values(), module._buffers.values()) for module in network.modules())
    stamp = tuple(_stamp(tensor) for tensor in chain.from_iterable(own) if tensor is not None)
    if network not in _kept or _kept[network][0] != stamp:
        _kept[network] = stamp, {}
    made = _kept[network][1]
    if key not in made:
        made[key] = make()
    return made[key]
