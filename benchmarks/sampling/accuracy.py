"""How far the fused engine's distributions are from the fp32 full pass's, with trained weights."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import armodels
from armodels.conformance.subject import random_condition
from armodels.core.network import Network
from armodels.sampling.controls import Controls
from armodels.sampling.engine import FREE, Job
from armodels.sampling.fused import FusedEngine
from armodels.sampling.noise import uniform
from benchmarks.sampling.launch import default_runs

GPT2 = "hf:openai-community/gpt2"


@dataclass(frozen=True)
class Accuracy:
    model: str
    bits: int
    tokens: int
    largest_gap: float
    """Between two probabilities of one token."""
    largest_log_gap: float
    mean_kl: float
    """Nats a token."""


@torch.no_grad()
def compare(name: str, network: Network, bits: int, rows: int, length: int) -> Accuracy:
    """On rows that the engine draws itself."""
    prompts = torch.full((rows, int(network.domain.first_given)), network.domain.vocab - 1)
    condition, start = random_condition(network.domain, rows, length), prompts.shape[1]
    record = torch.zeros(rows, length - start, network.head.size)
    engine = FusedEngine(Job(network, list(prompts), length, condition, Controls(), bits))
    tokens = engine.advance(uniform(0, range(rows), start, length), torch.full(record.shape[:2], FREE), record)
    full = network(torch.cat([prompts, tokens], dim=1), condition)
    gap = log_gap = divergence = 0.0
    for pair in zip(full.params[:, start:].split(64, dim=1), record.split(64, dim=1), strict=True):
        exact, found = (full.with_params(params.double()).log_probs() for params in pair)
        gap = max(gap, (exact.exp() - found.exp()).abs().max().item())
        log_gap = max(log_gap, (exact - found).abs().max().item())
        divergence += (exact.exp() * (exact - found)).sum().item()
    return Accuracy(name, bits, tokens.numel(), gap, log_gap, divergence / tokens.numel())


def accuracy(arguments: Namespace) -> Iterator[Accuracy]:
    for name, source in (default_runs(arguments) | {"GPT-2": GPT2}).items():
        network = armodels.load(source, device="cpu").network
        length = network.domain.length or (1200 if source == GPT2 else 16_000)
        for bits in (32, 16, 8):
            yield compare(name, network, bits, 1 if source == GPT2 else 16_000 // length, length)
