"""AdamW, with Muon (Jordan et al., 2024) in its place for hidden matrices and convolutions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from armodels.core.heads import LinearHead, ValueHead
from armodels.training.parallel import laid_out_like, whole
from armodels.training.settings import OptimSettings

MOMENTUM = 0.95
NARROWEST = 13  # a thinner matrix reads or writes raw values, where directions of equal size make no sense
STACK = 1 << 25  # numbers orthogonalised at once


def orthogonalised(matrices: Tensor) -> Tensor:
    """(count, rows, columns) with singular values pushed towards 1, by five Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def roles(network: nn.Module) -> dict[str, list[nn.Parameter]]:
    outputs: set[Tensor] = set()
    embeddings: set[Tensor] = set()
    for module in network.modules():
        if isinstance(module, LinearHead | ValueHead):
            outputs.update((module.output if isinstance(module, ValueHead) else module).parameters())
        elif isinstance(module, nn.Embedding):
            embeddings.add(module.weight)
    groups = defaultdict(list)
    for weight in network.parameters():
        thin = weight.ndim < 2 or min(len(weight), weight.shape[1:].numel()) < NARROWEST
        groups[
            "other" if weight in outputs else "embedding" if weight in embeddings else "other" if thin else "hidden"
        ].append(weight)
    return groups


class MuonAdamW(torch.optim.AdamW):
    """One optimiser, so that Lightning's automatic optimisation and one state dict cover both rules."""

    def __init__(self, network: nn.Module, settings: OptimSettings, dtype: torch.dtype) -> None:
        groups = [
            {
                "params": weights,
                "muon": role == "hidden" and settings.name == "muon",
                "peak": settings.lr * (settings.embedding_lr_scale if role == "embedding" else 1),
                "weight_decay": settings.weight_decay if role == "hidden" else 0.0,
            }
            for role, weights in roles(network).items()
        ]
        super().__init__(groups, settings.lr, betas=(0.9, 0.95), fused=True)
        self.dtype = dtype

    def scale_rates(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"] = group["peak"] * factor

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else closure()
        for group in self.param_groups:
            if group["muon"]:
                self._muon(group)
        super().step()  # it passes over the weights whose gradients Muon has used up
        return loss

    @torch.no_grad()
    def _muon(self, group: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                alike[weight.shape].append(weight)
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
        for shape, every in alike.items():
            count = max(1, STACK // shape.numel())
            for weights in (every[first : first + count] for first in range(0, len(every), count)):
                gradients = [weight.grad for weight in weights]
                momenta = [self.state[weight]["momentum"] for weight in weights]
                torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
                torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov
                stacked = torch.stack([whole(gradient) for gradient in gradients]).flatten(2).to(self.dtype)
                updates = orthogonalised(stacked).to(weights[0].dtype, memory_format=torch.contiguous_format)
                parts = [laid_out_like(update.view(shape), weights[0]) for update in updates]
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                # This gives the update an RMS of 0.2, which is about AdamW's (Liu et al., 2025).
                torch._foreach_add_(weights, parts, alpha=-group["lr"] * 0.2 * max(stacked.shape[1:]) ** 0.5)
                for weight in weights:
                    weight.grad = None
