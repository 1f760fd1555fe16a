"""Things made from a network's weights, kept for as long as the network lives and its weights stay the same."""

from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

SPOT_CHECKS = 16

_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, dict[Hashable, Any]]] = WeakKeyDictionary()


def _stamp(tensors: list[Tensor]) -> Hashable:
    """PyTorch doesn't count edits through `.data`, NumPy or a fused optimiser, so some values are compared as well."""
    marks = [(each.data_ptr(), each.shape, None if each.is_inference() else each._version) for each in tensors]
    # NumPy's slices cost far less than PyTorch's, which matters to a short request.
    spots = [_spots(each.detach().numpy().flat) for each in tensors if each.is_cpu and each.element_size() >= 4]
    if on_gpu := [_spots(each.detach().flatten()).float() for each in tensors if each.is_cuda]:
        spots.append(torch.cat(on_gpu).cpu().numpy())  # one wait for them all
    return tuple(marks), b"".join(each.tobytes() for each in spots)


def _spots(flat: Any) -> Any:
    return flat[:: len(flat) // SPOT_CHECKS | 1]


def is_hooked(module: nn.Module) -> bool:
    """Whether the user's own code runs with `module`'s, which nothing made from its weights would repeat."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def derived[Made](network: nn.Module, key: Hashable, make: Callable[[], Made]) -> Made:
    """`make()`, or what it gave last time. The result mustn't refer to `network` itself."""
    own = (chain(module._parameters.values(), module._buffers.values()) for module in network.modules())
    stamp = _stamp([tensor for tensor in chain.from_iterable(own) if tensor is not None])
    if network not in _kept or _kept[network][0] != stamp:
        _kept[network] = stamp, {}
    made = _kept[network][1]
    if key not in made:
        made[key] = make()
    return made[key]
