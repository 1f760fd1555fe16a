"""WaveNet against `wavenet-vocoder`."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from armodels.codecs.audio import AudioCodec
from benchmarks.sampling.measure import CORES, Contender, Row, among, busy_neighbour, on_threads, race, random_model

RATE = 16_000
PEER_LENGTH = 200  # its cost for each sample is constant, and a second of audio would take half a minute


def vocoder() -> Contender:
    np.int = int  # type: ignore[attr-defined]  # it predates NumPy 1.24
    from wavenet_vocoder import WaveNet

    with warnings.catch_warnings(action="ignore"):
        sizes = {"residual_channels": 64, "gate_channels": 128, "skip_out_channels": 256}
        peer = WaveNet(out_channels=256, layers=30, stacks=3, kernel_size=2, dropout=0.0, **sizes).eval()
    peer.make_generation_fast_()
    return torch.inference_mode()(partial(peer.incremental_forward, T=PEER_LENGTH))


def wavenet(_: Namespace) -> Iterator[Row]:
    model = random_model("wavenet", {"layers": 30, "width": 64, "skip_width": 256}, AudioCodec(RATE))
    peer = vocoder()
    one = {"one": partial(model.sample, length=RATE)}
    many = {"many": partial(model.sample, n=16, length=RATE // 4)}
    peers = {f"peer threads={threads}": on_threads(threads, peer) for threads in {1, CORES}}
    rates = race(one | many | peers, 1, rounds=5)
    single, batched = RATE * rates["one"], 4 * RATE * rates["many"]
    theirs = {name: PEER_LENGTH * rate for name, rate in among(rates, "peer").items()}
    yield Row("WaveNet 30 x 64/256, one stream", "samples/s", single, "wavenet-vocoder", theirs, 60)
    yield Row("WaveNet 30 x 64/256, one stream", "samples/s", single, "real time", {"16 kHz": RATE}, 2)
    yield Row("WaveNet 30 x 64/256, 16 streams", "samples/s", batched, "our one stream", {"": single}, 4)
    with busy_neighbour():
        busy = RATE * race(one, 1)["one"]
    yield Row("WaveNet, one stream, busy neighbour", "samples/s", busy, "our own, alone", {"": single})
