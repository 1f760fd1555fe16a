"""The networks and inputs that the probes work on."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from armodels.core.condition import NO_LABEL, Condition
from armodels.core.domain import Domain
from armodels.core.network import Network
from armodels.core.options import Options
from armodels.models.ngram import NGram
from armodels.models.transformer import Transformer

WORK = 2e10  # weights x tokens that one probe may spend
MOST_SYMBOLS = 512
NARROW = {"width": 32, "skip_width": 64, "hidden": 64, "context": 64}


@dataclass(frozen=True)
class Subject:
    kind: type[Network]
    config: Options
    domain: Domain

    def build(self) -> Network:
        return self.kind(self.config, self.domain).eval()

    def shrunk(self, vocab: int, rows: int, columns: int) -> "Subject":
        """The same network over fewer tokens and, if it makes images, smaller ones."""
        domain = self.domain
        grid = domain.grid and (min(rows, domain.grid[0]), min(columns, domain.grid[1]), domain.grid[2])
        vocab = min(vocab, domain.vocab)
        start = None if domain.start is None else vocab - 1
        return replace(self, domain=replace(domain, vocab=vocab, grid=grid, start=start))

    def affordable(self, network: Network) -> tuple["Subject", str]:
        """This subject or, if `network` is too large to probe, a narrower one; and the options that were lowered."""
        values, length = self.config.model_dump(), probe_length(network)
        subject = self.shrunk(MOST_SYMBOLS, 32, 32) if self.domain.values == "symbols" else self.shrunk(1 << 16, 32, 32)
        changes: dict[str, object] = {}
        if sum(weight.numel() for weight in network.parameters()) * length > WORK / 2:
            changes = {name: most for name, most in NARROW.items() if (values.get(name) or 0) > most}
            if issubclass(self.kind, Transformer):  # keep the kind of attention
                group = values["heads"] // (values["kv_heads"] or values["heads"])
                kv_heads = min(2, values["heads"] // group)
                changes |= {
                    "layers": min(values["layers"], 4),
                    "heads": kv_heads * min(group, 2),
                    "kv_heads": kv_heads,
                    "head_width": 16,
                }
        config = self.config.model_copy(update=changes)
        if subject.domain.grid != self.domain.grid:
            changes["grid"] = "x".join(map(str, subject.domain.grid or ()))
        return replace(subject, config=config), ", ".join(f"{name}={value}" for name, value in changes.items())

    def randomised(self, gain: float = 1.0) -> tuple[Network, Tensor]:
        """A float64 network with every weight random, since a layer of zeros would pass anything; and a row for it."""
        network = randomise(self.build().double(), gain)
        row = torch.randint(self.domain.vocab, (1, probe_length(network)))
        if isinstance(network, NGram):  # its weights are counts: give it this row, with many variations
            rows = row.repeat(64, 1)
            network.count(torch.where(torch.rand(rows.shape) < 0.15, torch.randint_like(rows, self.domain.vocab), rows))
        return network, row


@torch.no_grad()
def randomise(network: Network, gain: float = 1.0) -> Network:
    for name, weight in network.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, gain * weight[0].numel() ** -0.5)
        else:
            weight.normal_(1.0 if name.endswith("weight") else 0.0, 0.2)  # a norm's gain, or a bias
    return network


def probe_length(network: Network) -> int:
    """A whole image; or enough tokens that windows slide, and that ring buffers wrap around."""
    return network.domain.length or (network.receptive_field or 16) * 3 // 2 + 8


def random_condition(domain: Domain, rows: int, length: int) -> Condition:
    label = torch.arange(rows) % (domain.labels + 1) if domain.labels else None
    frames = torch.randn(rows, length // domain.hop + 1, domain.mels) * 2.5 - 5 if domain.mels else None
    return Condition(None if label is None else torch.where(label == domain.labels, NO_LABEL, label), frames)


def affordable(positions: Tensor, network: Network, length: int) -> list[int]:
    """All `positions`, or for a large network the first, the last and a random choice of the others."""
    weights = sum(weight.numel() for weight in network.parameters()) + network.head.size * 16
    count = max(24, int(WORK / (weights * length)))
    if len(positions) <= count:
        return positions.tolist()
    middle = positions[8:-8]
    return sorted(
        torch.cat([positions[:8], middle[torch.randperm(len(middle))[: count - 16]], positions[-8:]]).tolist()
    )


def changed(row: Tensor, where: int | slice, vocab: int) -> Tensor:
    row = row.clone()
    row[:, where] = (row[:, where] + torch.randint_like(row[:, where], 1, vocab)) % vocab
    return row


def gap(first: Tensor, second: Tensor) -> Tensor:
    """The largest difference along the last axis. Equal infinities agree, and NaN agrees with nothing."""
    return torch.where(first == second, 0, first - second).abs().nan_to_num(math.inf, math.inf).amax(-1)
