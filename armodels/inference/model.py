"""A trained model, ready to sample and score."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

import torch
from torch import Tensor

from armodels import models
from armodels.codecs.base import Codec
from armodels.core.condition import Condition, pad_frames
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.datasets.corpus import Corpus
from armodels.inference import checkpoint, scoring
from armodels.inference.request import Request, SampleOptions, as_list, label_numbers
from armodels.inference.samples import Samples
from armodels.sampling.choice import choose_engine
from armodels.sampling.loop import Row, Sampler, check_fits
from armodels.sampling.precision import Precision
from armodels.sampling.stopping import before_stop, undecided

if TYPE_CHECKING:
    from armodels.codecs.audio import AudioCodec

DEFAULT_PRECISION: Precision = 16


def load(
    source: str | Path,
    device: str | torch.device = "auto",
    precision: Precision = DEFAULT_PRECISION,
    network: str | type[Network] | None = None,
) -> "Model":
    """Open a run folder, a checkpoint file, or "hf:NAME_OR_FOLDER".

    `precision` is the width of the weights when sampling. Likelihoods always use the fp32 weights. `network` is your
    own class, or its FILE.py:Class, where the checkpoint was trained with one.
    """
    if network is not None:
        models.trust(network)
    if precision not in get_args(Precision):
        raise UserError(f"precision={precision!r} must be one of {', '.join(map(str, get_args(Precision)))}.")
    target = find_device(device)
    saved = checkpoint.read(source)
    for module in (saved.network, getattr(saved.codec, "autoencoder", None)):
        if module is not None:
            module.to(target)
    return Model(saved.network, saved.codec, saved.labels, precision, saved.config, saved.path)


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"device={name} isn't available here. Try device=cpu or device=auto.") from None


class Model:
    def __init__(
        self,
        network: Network | None,
        codec: Codec,
        labels: Sequence[str] = (),
        precision: Precision = DEFAULT_PRECISION,
        config: dict[str, Any] | None = None,
        path: Path | None = None,
    ) -> None:
        self._network = network
        self.codec = codec
        self.labels = list(labels)
        self.precision = precision
        self.path = path and path.absolute()
        self.config = config or {}
        """The settings of the run that trained it."""

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def describe(self) -> str:
        return f"{type(self._network).__name__ if self.generates else 'VQ-VAE'} for {self.codec.describe()}"

    @property
    def generates(self) -> bool:
        """False for a VQ-VAE on its own."""
        return self._network is not None

    @property
    def network(self) -> Network:
        if self._network is None:
            raise UserError(
                "A VQ-VAE only encodes and decodes. To sample, train a prior: model=vq_transformer model.tokenizer=RUN."
            )
        return self._network

    def require_unconditional(self, use: str) -> None:
        if self.labels and self.config.get("model", {}).get("label_dropout") == 0:
            raise UserError(f"{use} needs a model that has seen rows without labels, and model.label_dropout was 0.")

    def encode(self, value: Any) -> Tensor:
        """(length,) tokens of a string, an image, a waveform, or the Path of a file."""
        return self.codec.encode(value)

    def decode(self, tokens: Tensor) -> Any:
        return self.codec.decode(self._checked(tokens, 1))

    def log_prob(self, tokens: Tensor, label: Any = None, mel: Any = None) -> Tensor:
        """The log-probability of each token of (batch, length), in nats.

        `label` and `mel` are one for all rows, or a list with one for each. With no label, a conditional model gives
        its unconditional likelihood.
        """
        tokens = self._checked(tokens, 2)
        labels, mels = as_list(label), as_list(mel)
        if any(len(given) not in (0, 1, len(tokens)) for given in (labels, mels)):
            raise UserError(f"Give one label or mel, or one for each of the {len(tokens)} rows.")
        if not labels:
            self.require_unconditional("Scoring without a label")
        if bool(mels) != bool(self.codec.domain.mels):
            raise UserError("A vocoder needs mel=, and other models don't take it.")
        frames = [cast("AudioCodec", self.codec).frames(value)[0] for value in mels]
        padded = pad_frames(frames).expand(len(tokens), -1, -1) if frames else None
        condition = Condition(label_numbers(labels, self.labels, len(tokens)), padded)
        return scoring.log_probs(self.network, Corpus.of(list(tokens), condition))

    def _checked(self, tokens: Tensor, axes: int) -> Tensor:
        try:
            tokens, domain = torch.as_tensor(tokens).cpu(), self.codec.domain
        except (TypeError, ValueError, RuntimeError):
            raise UserError("Tokens must be a tensor of integers, such as encode(value)[None] gives.") from None
        if tokens.ndim != axes or (tokens.is_floating_point() and tokens.numel()):
            shape = "(batch, length)" if axes == 2 else "(length,)"
            raise UserError(f"Tokens must be integers of shape {shape}, not {tokens.dtype} of {tuple(tokens.shape)}.")
        tokens = tokens.long()
        if ((tokens < 0) | (tokens >= domain.vocab)).any():
            raise UserError(f"Tokens must be from 0 to {domain.vocab - 1}.")
        if tokens.shape[-1] > (domain.length or tokens.shape[-1]):
            raise UserError(f"An image has {domain.length:,} tokens, not {tokens.shape[-1]:,}.")
        return tokens

    def sample(self, **options: Any) -> Samples:
        """Draw samples. The keywords are the fields of `SampleOptions`, as `armodels sample --help` lists them."""
        request, sampler = self.prepare(options)
        check_fits(len(request.rows), max(row.end for row in request.rows), self.codec.expansion)
        return self.collect(request, sampler, sampler.run(request.rows, request.condition))

    def stream(self, **options: Any) -> Iterator[Any]:
        """One sample as it is drawn: pieces of new text or new waveform, or the image so far."""
        request, sampler = self.prepare(options)
        if len(request.rows) > 1:
            raise UserError("stream draws one sample. Use sample for n above 1, or for several prompts.")
        return self.pieces(request, request.rows[0], sampler.run(request.rows, request.condition))

    def prepare(self, options: dict[str, Any]) -> tuple[Request, Sampler]:
        """Check `options` and set up their rows, without drawing anything."""
        parsed = SampleOptions.parse(options)
        if parsed.guided:
            self.require_unconditional("guidance")
        engine = choose_engine(parsed.engine, self.network)
        request = Request.of(parsed, self.network, self.codec, self.labels)
        return request, Sampler(self.network, engine, parsed, request.seed, self.precision, parsed.batch_size)

    def pieces(
        self, request: Request, row: Row, chunks: Iterator[tuple[Row, Tensor]], with_prompt: bool = False
    ) -> Iterator[Any]:
        """Decode one row's `chunks` as they come."""
        decoder, stops, held = self.codec.decoder(), request.options.stop, ""
        opening = "" if request.options.chat else decoder.push(row.prompt)
        if with_prompt and len(opening):
            yield opening
        for _, tokens in chunks:
            piece = decoder.push(tokens, final=row.reason is not None)
            if stops:
                text = before_stop(held + piece, stops)
                sure = len(text) - (0 if row.reason else undecided(text, stops))
                piece, held = text[:sure], text[sure:]
            if len(piece):
                yield piece

    def collect(self, request: Request, sampler: Sampler, chunks: Iterator[tuple[Row, Tensor]]) -> Samples:
        parts = [[row.prompt] for row in request.rows]
        for row, tokens in chunks:
            parts[row.index].append(tokens)
        lengths = [len(row.prompt) + row.drawn for row in request.rows]
        padded = torch.zeros(len(parts), max(lengths), dtype=torch.long)
        rows = [torch.cat(part, out=row[:length]) for part, row, length in zip(parts, padded, lengths, strict=True)]
        prompt_lengths = torch.tensor([len(row.prompt) for row in request.rows])
        if self.codec.kind == "text":
            values = [
                "".join(self.pieces(request, row, iter([(row, tokens[len(row.prompt) :])]), with_prompt=True))
                for row, tokens in zip(request.rows, rows, strict=True)
            ]
        else:
            values = self.codec.decode_rows(rows)

        def score() -> Tensor:
            scores = scoring.log_probs(self.network, Corpus.of(rows, request.condition))
            return torch.where(torch.arange(scores.shape[1]) >= prompt_lengths[:, None], scores, 0).double().sum(1)

        return Samples(
            tokens=padded,
            lengths=torch.tensor(lengths),
            prompt_lengths=prompt_lengths,
            values=values,
            reasons=[row.reason or "length" for row in request.rows],
            labels=request.labels,
            seed=request.seed,
            engine=sampler.engine.name,
            codec=self.codec,
            score=score,
        )

    def evaluate(self, path: str | Path | None = None, test: bool = False, **data: Any) -> dict[str, Any]:
        """The figures of the evaluate command: for all of `path`, or by default the run's own held-out split."""
        from armodels.inference.evaluation import evaluate

        return evaluate(self, data if path is None else data | {"path": path}, test).figures

    def export(self, folder: str | Path) -> None:
        """Write a folder that `transformers` loads."""
        from armodels.inference.huggingface import export_model

        export_model(self.network, self.codec, Path(folder).expanduser())
