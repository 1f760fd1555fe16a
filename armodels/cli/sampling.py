"""Draw samples from a trained model.

python -m armodels.sample checkpoint=runs/mnist out=samples/ n=16 seed=0 temperature=0.9
python -m armodels.sample checkpoint=runs/text prompt="Well, it's late!" length=300 top_p=0.95
python -m armodels.sample checkpoint=runs/speech prompt=clip.wav seconds=10
"""

import sys
from collections.abc import Iterator
from itertools import tee
from pathlib import Path

from armodels.cli.command import simple_command
from armodels.cli.opening import Opening
from armodels.files.terminal import printable
from armodels.inference.model import DEFAULT_PRECISION, Model, load
from armodels.inference.request import Request, SampleOptions
from armodels.inference.samples import Samples, new_paths, record
from armodels.sampling.loop import Sampler, check_fits
from armodels.sampling.precision import Precision

HELD_TOKENS = 1 << 20  # longer audio goes straight to disk


class SampleCommand(SampleOptions, Opening):
    out: Path | None = None
    """The folder to add the samples to. Defaults to samples/ for images and audio; text is only printed."""
    precision: Precision = DEFAULT_PRECISION
    """Bits to a weight while sampling."""


def sample(options: SampleCommand) -> None:
    model = load(options.checkpoint, options.device, options.precision, options.network)
    request, sampler = model.prepare({name: getattr(options, name) for name in SampleOptions.model_fields})
    if any("\\n" in stop for stop in options.stop):
        print("""Note: a typed \\n is a backslash and an n. For a line break, write stop='["\\n"]'.""", file=sys.stderr)
    rows, text = request.rows, model.codec.kind == "text"
    out = options.out or (None if text else Path("samples"))
    if out is not None:
        out.expanduser().mkdir(parents=True, exist_ok=True)  # a bad folder should fail before the work, not after
    if model.codec.kind == "audio" and max(row.end for row in rows) * model.codec.expansion > HELD_TOKENS:
        _stream_audio(model, request, sampler, new_paths(out or Path(), model.codec, len(rows)))
    else:
        check_fits(len(rows), max(row.end for row in rows), model.codec.expansion)
        chunks = sampler.run(rows, request.condition)
        if text and len(rows) == 1:
            chunks, live = tee(chunks)
            _print(model.pieces(request, rows[0], live, with_prompt=True))
        samples = model.collect(request, sampler, chunks)
        if text:
            _report(samples)
        if out is not None:
            samples.save(out)
    saved = f" Saved {len(rows):,} in {out}" if out else ""
    print(f"Seed {request.seed}, {sampler.engine.name} engine.{saved}", file=sys.stderr)


def _print(pieces: Iterator[str]) -> None:
    for piece in pieces:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)


def _report(samples: Samples) -> None:
    for row, value in enumerate(samples.values):
        if len(samples) > 1:
            _print(iter([value]))
        tokens = samples.lengths[row] - samples.prompt_lengths[row]
        facts = f"{tokens} tokens, ended by {samples.reasons[row]}, log-probability {samples.log_probs[row]:.2f}"
        print(f"-- sample {row}: {facts}", file=sys.stderr)


def _stream_audio(model: Model, request: Request, sampler: Sampler, paths: list[Path]) -> None:
    from armodels.files.audio import write_audio

    for row, path in zip(request.rows, paths, strict=True):
        chunks = sampler.run([row], request.condition)
        write_audio(path, model.pieces(request, row, chunks, with_prompt=True), model.codec.sample_rate)
        label = request.labels[row.index] if request.labels else None
        record(path, request.seed, sampler.engine.name, label, row.drawn, row.reason, None)


def main() -> None:
    simple_command(SampleCommand, __doc__, sample)
