"""Sharding, recomputation and compilation, applied from outside the network."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from armodels.core.errors import UserError
from armodels.models.transformer import Transformer


def blocks_of(network: nn.Module | None, option: str) -> nn.ModuleList:
    if not isinstance(network, Transformer):
        raise UserError(f"{option} is for Transformers. To save memory, try trainer.accumulate_grad_batches=4.")
    return network.blocks


def recompute(network: nn.Module) -> None:
    for block in blocks_of(network, "checkpoint_activations"):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]


def shard(network: nn.Module, mesh: Any) -> None:
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    for block in blocks_of(network, "trainer.strategy=fsdp"):
        fully_shard(block, mesh=mesh)
    fully_shard(network, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(network, "log_prob")


def compile_in_place(network: nn.Module) -> None:
    """In place, so that the weights keep their names."""
    if isinstance(network, Transformer):
        for block in network.blocks:  # they are alike, so this compiles once
            block.compile()
    elif hasattr(network, "log_prob"):
        network.log_prob = torch.compile(network.log_prob)  # type: ignore[assignment,arg-type]
    else:
        for part in (network.get_submodule("encoder"), network.get_submodule("decoder")):
            part.forward = torch.compile(part.forward)  # type: ignore[method-assign]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this for a sharded tensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """This rank's part of `tensor`, which every rank has whole."""
    if not is_sharded(model):
        return tensor
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(model, DTensor)
    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


def gathered(tensors: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Whole tensors on the CPU, one at a time. Ranks that only take part pass `keep=False`."""
    wholes = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in wholes if keep}
