"""Training tokens a second at equal size, with fused AdamW and the same precision on both sides."""

import copy
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from armodels import models
from armodels.core.domain import Domain
from armodels.inference.sizing import count_parameters
from armodels.training.allocator import keeping_memory
from armodels.training.lightning import fast_at_bf16
from armodels.training.parallel import compile_in_place
from benchmarks.generative import gated_pixelcnn
from benchmarks.sampling.measure import Contender, Row, among, race

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEPS = 3
Peer = tuple[nn.Module, Callable[[nn.Module], Tensor]]


def stepper(network: nn.Module, loss: Callable[[nn.Module], Tensor]) -> Contender:
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def steps() -> None:
        for _ in range(STEPS):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=fast_at_bf16(DEVICE)):
                value = loss(network)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        value.item()  # waits for a GPU

    return steps


def compared(
    arguments: Namespace,
    work: str,
    ours: nn.Module,
    tokens: Tensor,
    peer: str,
    theirs: Mapping[str, Peer],
    target: float,
) -> Row:
    """Each side counts at its fastest setting. The peer's fastest eager setting is the one that is also compiled."""

    def our_loss(network: nn.Module) -> Tensor:
        return -network.log_prob(tokens).mean()

    ours.to(DEVICE)
    contenders = {"ours eager": stepper(ours, our_loss)}
    contenders |= {f"peer {name}": stepper(network.to(DEVICE), loss) for name, (network, loss) in theirs.items()}
    with keeping_memory():  # the peer gains from this too
        rates = race(contenders, STEPS * tokens.numel(), rounds=3)
        if not arguments.no_compile:
            compile_in_place(twin := copy.deepcopy(ours))
            best = max(theirs, key=lambda name: rates[f"peer {name}"])
            contenders["ours compiled"] = stepper(twin, our_loss)
            contenders[f"peer {best}, compiled"] = stepper(theirs[best][0], torch.compile(theirs[best][1]))
            rates = race(contenders, STEPS * tokens.numel(), rounds=3)
    notes = among(rates, "ours") | {"our parameters": count_parameters(ours)}
    notes |= {"their parameters": count_parameters(next(iter(theirs.values()))[0])}
    notes |= {f"their {name}": rate for name, rate in among(rates, "peer").items()}
    return Row(work, "tokens/s", max(among(rates, "ours").values()), peer, among(rates, "peer"), target, notes)


def llama(arguments: Namespace) -> Iterator[Row]:
    from transformers import LlamaConfig, LlamaForCausalLM

    tokens = torch.randint(257, (64 if DEVICE.type == "cuda" else 16, 128), device=DEVICE)
    options = {"layers": 4, "width": 128, "heads": 4, "context": 128, "qk_norm": False}
    ours = models.build("transformer", options, Domain(257, start=256))
    sizes = {"hidden_size": 128, "intermediate_size": ours.config.hidden_size, "num_hidden_layers": 4}
    theirs: dict[str, Peer] = {
        f"{attention} attention": (
            LlamaForCausalLM(
                LlamaConfig(vocab_size=257, num_attention_heads=4, attn_implementation=attention, **sizes)
            ),
            lambda network: network(tokens, labels=tokens, use_cache=False).loss,
        )
        for attention in ("sdpa", "eager")
    }
    yield compared(arguments, "Transformer 4 x 128", ours, tokens, "transformers' Llama", theirs, 1.5)


def wavenet(arguments: Namespace) -> Iterator[Row]:
    np.int = int  # the peer predates NumPy 1.24
    from wavenet_vocoder import WaveNet

    tokens = torch.randint(256, (2, 4096), device=DEVICE)
    ours = models.build("wavenet", {"layers": 30, "width": 64, "skip_width": 256}, Domain(256, "mu_law"))
    sizes = {"residual_channels": 64, "gate_channels": 128, "skip_out_channels": 256, "weight_normalization": False}
    with warnings.catch_warnings(action="ignore"):
        peer = WaveNet(out_channels=256, layers=30, stacks=3, kernel_size=2, dropout=0.0, **sizes)
    one_hot = F.one_hot(tokens, 256).mT.float().contiguous()
    theirs: dict[str, Peer] = {
        "eager": (peer, lambda network: F.cross_entropy(network(one_hot)[..., :-1], tokens[:, 1:]))
    }
    yield compared(arguments, "WaveNet 30 x 64/256", ours, tokens, "wavenet-vocoder", theirs, 2)


def pixelcnn(arguments: Namespace) -> Iterator[Row]:
    if arguments.pytorch_generative is None:
        raise FileNotFoundError("it needs --pytorch-generative CHECKOUT")
    kind = gated_pixelcnn(arguments.pytorch_generative)
    tokens = torch.randint(2, (8, 784), device=DEVICE)
    images = tokens.view(-1, 1, 28, 28).float()
    ours = models.build("pixelcnn", {"layers": 10, "width": 128, "skip_width": 128}, Domain(2, "pixels", (28, 28, 1)))
    theirs: dict[str, Peer] = {
        name: (
            kind(n_gated=10, gated_channels=128).to(memory_format=layout),
            lambda network: F.binary_cross_entropy_with_logits(network(images), images),
        )
        for name, layout in (("eager", torch.contiguous_format), ("channels last", torch.channels_last))
    }
    yield compared(arguments, "PixelCNN 10 x 128", ours, tokens, "pytorch-generative", theirs, 1.5)
