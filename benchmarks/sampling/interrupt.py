"""How long Ctrl-C takes to stop large requests."""

import signal
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from armodels.codecs.audio import AudioCodec
from armodels.codecs.image import ImageCodec
from benchmarks.sampling.images import PIXELCNN
from benchmarks.sampling.measure import Contender, Row, random_model
from benchmarks.sampling.text import llama_layout


def delay(contender: Contender, after: float) -> float:
    timer = threading.Timer(after, signal.raise_signal, [signal.SIGINT])
    began = time.perf_counter()
    try:
        timer.start()
        contender()
    except KeyboardInterrupt:
        return time.perf_counter() - began - after
    finally:
        timer.cancel()
    raise RuntimeError("The sample ended before it could be interrupted.")


def interrupt(_: Namespace) -> Iterator[Row]:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    requests = [
        (llama_layout("124M"), {"n": 64, "prompt": "a" * 900}),
        (random_model("pixelcnn", PIXELCNN, ImageCodec(32, 32, 3)), {"n": 5000}),
        (random_model("wavenet", {"layers": 30, "skip_width": 256}, AudioCodec(16_000)), {"n": 64, "seconds": 600}),
    ]
    delays = []
    for model, options in requests:
        model.sample(length=1)
        delays += [delay(partial(model.sample, **options), after) for after in (0.3, 0.7, 1.1)]
    notes = {f"request {number}, seconds": seconds for number, seconds in enumerate(delays)}
    yield Row("Ctrl-C, the slowest of nine large requests", "s", 1 / max(delays), "the limit", {"": 1.0}, 1, notes)
