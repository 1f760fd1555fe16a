"""How large a network is. This works as well on the meta device, where nothing is allocated."""

from torch import nn

from armodels.core.network import Network


def count_parameters(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def cache_bytes(network: Network, width: int) -> int:
    """What one sequence's cache allocates at its longest, with `width` bytes to a float."""
    cache = network.new_cache(1, network.domain.length or network.receptive_field or 1)
    return sum(part.numel() * width if part.is_floating_point() else part.nbytes for part in cache.tensors())


def in_bytes(size: float) -> str:
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def describe_size(network: nn.Module) -> str:
    line = f"{count_parameters(network):,} parameters"
    if isinstance(network, Network):
        line += f", {network.describe_reach()}"
        if network.has_cache:
            single, half = (in_bytes(cache_bytes(network, width)) for width in (4, 2))
            line += f", cache {single} a sequence ({half} at 16 bits)"
    return line
