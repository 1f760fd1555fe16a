"""Finding out whether a network's step can be replayed as a graph.

A graph repeats launches and skips Python, so whatever varies between steps must be in tensors that stay in place.
The step is given its position as a tensor: any use of that in Python then shows up as a wait for the device.
"""

import copy
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from armodels.core.distributions import Distribution
from armodels.core.network import Cache, Network

PLAIN = (int, float, str, type(None), torch.dtype, torch.device)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class NotReplayable(Exception):
    pass


class Clock(nn.Parameter):
    """A position on the device. As with an int, `+=` leaves other names for it unchanged."""

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc,override]
        return self + other

    def __isub__(self, other: Any) -> Tensor:  # type: ignore[misc,override]
        return self - other


def static_step(network: Network, token: Tensor, cache: Cache, clock: Tensor, phase: int) -> Distribution:
    """`network.step` from position `clock`, which moves on. `cache.position` is left as it was."""
    position = cache.position
    cache.position, cache.phase = Clock(clock, requires_grad=False), phase
    try:
        distribution = network.step(token, cache)
        clock.copy_(cache.position)
    finally:
        cache.position = position
    return distribution


def leaves(value: Any) -> list[Any]:
    """Everything that `value` holds, but for a cache's position and phase."""
    if isinstance(value, Cache):
        value = {name: part for name, part in vars(value).items() if name not in ("position", "phase")}
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.items())
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def layout(cache: Any) -> Hashable:
    """Caches of one layout differ only in their tensors' values, so one can be copied into another."""
    if not isinstance(cache, Cache):
        raise NotReplayable("its cache isn't a Cache")
    for leaf in leaves(cache):
        if not isinstance(leaf, (Tensor, *PLAIN)):
            raise NotReplayable(f"its cache holds a {type(leaf).__name__}")
        if isinstance(leaf, Tensor) and leaf.nbytes > leaf.untyped_storage().nbytes():
            raise NotReplayable("its cache holds an expanded tensor")
    return tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves(cache))


@contextmanager
def staying_in_place(cache: Cache) -> Iterator[None]:
    before, held = layout(cache), tensors(cache)  # holding them keeps their addresses from being used again
    addresses = [tensor.data_ptr() for tensor in held]
    yield
    if layout(cache) != before or [tensor.data_ptr() for tensor in tensors(cache)] != addresses:
        raise NotReplayable("its step replaces part of the cache, rather than writing into it")


class NoWaiting(TorchDispatchMode):
    """Refuses operations whose results the host needs, and work on any other device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with self:  # look inside operations that are made of others
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.overloadpacket.__name__ in INDEXING:
            waits = any(index.dtype == torch.bool for index in tensors(args[1]))
        else:
            waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if waits:
            raise NotReplayable(f"its step waits for the device, in {func}")
        result = func(*args, **kwargs)
        if any(tensor.device != self.device and tensor.ndim and tensor.numel() for tensor in tensors([args, result])):
            raise NotReplayable(f"its step uses another device, in {func}")
        return result


@contextmanager
def no_waiting(device: torch.device) -> Iterator[None]:
    with NoWaiting(device):
        if device.type != "cuda":
            yield
            return
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # it says that it is a prototype
            torch.cuda.set_sync_debug_mode("error")  # this also sees waits inside an operation
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def rehearse(network: Network, token: Tensor, cache: Cache, phase: int) -> None:
    """Take the next step both ways, on copies of `cache`. Raises NotReplayable unless they agree."""
    plain, static = copy.deepcopy(cache), copy.deepcopy(cache)
    expected = network.step(token, plain)
    clock = token.new_full((), int(cache.position))
    try:
        with staying_in_place(static), no_waiting(token.device):
            found = static_step(network, token, static, clock, phase)
    except (NotReplayable, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the same step has just worked with an int
        raise NotReplayable(f"its step fails when the position is a tensor: {error}") from error
    if not plain.position == int(clock) == cache.position + 1:
        raise NotReplayable("its step doesn't add 1 to cache.position")
    tolerance = max(1e-3, 8 * torch.finfo(network.dtype).eps)
    pairs = zip(tensors([expected.params, plain]), tensors([found.params, static]), strict=True)
    if layout(plain) != layout(static) or not all(_close(*pair, tolerance) for pair in pairs):
        raise NotReplayable("its step gives another result when the position is a tensor")


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if not first.is_floating_point():
        return first.equal(second)
    return first.allclose(second, tolerance, tolerance, equal_nan=True)
