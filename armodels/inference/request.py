"""The options of `sample`, and their translation into rows for the sampler."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator
from torch import Tensor

from armodels.codecs.base import Codec
from armodels.core.condition import Condition, pad_frames
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.sampling import stopping
from armodels.sampling.choice import EngineName
from armodels.sampling.controls import Controls
from armodels.sampling.loop import Row

if TYPE_CHECKING:
    from armodels.codecs.audio import AudioCodec
    from armodels.codecs.text import TextCodec

TEXT_LENGTH = 500
AUDIO_SECONDS = 3.0
MAX_ROWS = 1_000_000
ONLY_FOR = {"stop": "text", "chat": "text", "prompt_file": "text", "keep": "image", "seconds": "audio", "mel": "audio"}


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


OneOrMany = BeforeValidator(as_list)


class SampleOptions(Controls):
    n: int = Field(1, ge=1, le=MAX_ROWS)
    """Samples to draw, for each prompt."""
    length: int | None = Field(None, ge=1)
    """New tokens in each sample. Defaults to 500 of text, 3 seconds of audio, or the rest of the image."""
    seconds: float | None = Field(None, gt=0)
    """The length of new audio."""
    prompt: Annotated[list[Any], OneOrMany] = []
    """Text to continue, or the path of an image to complete or a clip to continue."""
    prompt_file: Path | None = None
    """A file with one text prompt a line, or JSON Lines or CSV with a `text` field."""
    chat: bool = False
    """Put each prompt in the tokenizer's chat template, and give the reply alone."""
    keep: float | None = Field(None, ge=0, lt=1)
    """The share of a prompt image's rows to keep. Defaults to 0.5."""
    mel: Annotated[list[Any], OneOrMany] = []
    """For a vocoder: a clip to resynthesise, or a .npy spectrogram."""
    label: Annotated[list[Any], OneOrMany] = []
    """The class or speaker, by name. By default samples cycle through them all."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany] = []
    """Text that ends a sample, and is left out of it. Repeat the option for several."""
    stop_tokens: Annotated[list[NonNegativeInt], OneOrMany] = []
    """Token numbers that end a sample."""
    loop_ngram: int | None = Field(None, ge=1, le=1024)
    """End a sample when an n-gram of at most this many tokens comes loop_repeats times in a row."""
    loop_repeats: int = Field(4, ge=2)
    seed: int | None = Field(None, ge=0, lt=2**63)
    """By default a fresh one, which is reported."""
    engine: EngineName = "auto"
    batch_size: int | None = Field(None, ge=1)
    """Rows sampled together. By default as many as fit in memory. It doesn't change the samples."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.length and self.seconds:
            raise ValueError("Give length or seconds, not both.")
        if self.prompt and self.prompt_file:
            raise ValueError("Give prompt or prompt_file, not both.")
        if self.loop_repeats != SampleOptions.model_fields["loop_repeats"].default and not self.loop_ngram:
            raise ValueError("loop_repeats needs loop_ngram.")
        if not (self.prompt or self.prompt_file) and (self.chat or self.keep is not None):
            raise ValueError(f"{'chat' if self.chat else 'keep'} needs a prompt.")
        return self


@dataclass(frozen=True)
class Request:
    """Everything about one call, checked before any token is drawn."""

    options: SampleOptions
    rows: list[Row]
    condition: Condition
    labels: list[str] | None
    seed: int

    @classmethod
    def of(cls, options: SampleOptions, network: Network, codec: Codec, labels: Sequence[str]) -> "Request":
        _check_applies(options, network, codec)
        prompts = _prompts(options, codec)
        spectrograms = [cast("AudioCodec", codec).frames(value) for value in options.mel]
        cases = max(len(prompts), len(spectrograms))
        if len(prompts) not in (1, cases) or len(spectrograms) not in (0, 1, cases):
            raise UserError(f"{len(prompts)} prompts don't pair with {len(spectrograms)} spectrograms.")
        rows, frames = [], []
        for index in range(cases * options.n):
            prompt, limit = prompts[index // options.n % len(prompts)], network.domain.length
            if spectrograms:
                spectrogram, limit = spectrograms[index // options.n % len(spectrograms)]
                frames.append(spectrogram)
            rows.append(Row(index, prompt, _end(options, codec, len(prompt), limit), _rules(options, codec, prompt)))
        numbers = label_numbers(options.label or labels, labels, len(rows))
        condition = Condition(numbers, pad_frames(frames) if frames else None)
        names = None if numbers is None else [labels[number] for number in numbers.tolist()]
        return cls(options, rows, condition, names, secrets.randbits(31) if options.seed is None else options.seed)


def label_numbers(asked: Sequence[Any], known: Sequence[str], count: int) -> Tensor | None:
    """`count` label numbers, cycling through the names `asked`."""
    if not asked:
        return None
    if not known:
        raise UserError("This model has no labels. Train one with model.conditional=true.")
    numbers = {name: number for number, name in enumerate(known)}
    for name in map(str, asked):
        if name not in numbers:
            raise UserError(f"Unknown label '{name}'. This model knows: {', '.join(known)}.")
    return torch.tensor([numbers[str(asked[index % len(asked)])] for index in range(count)])


def _check_applies(options: SampleOptions, network: Network, codec: Codec) -> None:
    domain = network.domain
    for name, kind in ONLY_FOR.items():
        if getattr(options, name) != SampleOptions.model_fields[name].default and codec.kind != kind:
            raise UserError(f"{name} is an option for {kind} models, and this one makes {codec.kind}.")
    options.check_applies_to(network.head)
    if options.guided and not domain.labels:
        raise UserError("guidance needs a model trained with model.conditional=true.")
    if domain.mels and not options.mel:
        raise UserError("This model is a vocoder. Pass mel=CLIP or mel=SPECTROGRAM.npy.")
    if options.mel and not domain.mels:
        raise UserError("mel needs a vocoder: a WaveNet trained with data.mels=80.")
    if max(options.stop_tokens, default=0) >= domain.vocab:
        raise UserError(f"stop_tokens must be below {domain.vocab}, the size of the vocabulary.")


def _prompts(options: SampleOptions, codec: Codec) -> list[Tensor]:
    values = options.prompt
    if options.prompt_file is not None:
        from armodels.files.text import read_prompts

        values = read_prompts(options.prompt_file)
    if codec.kind == "text":
        return [_text_prompt(value, cast("TextCodec", codec), options.chat) for value in values or [""]]
    prompts = [codec.encode(value) for value in values] or [torch.zeros(0, dtype=torch.long)]
    if (grid := codec.domain.grid) is not None:
        kept = int((0.5 if options.keep is None else options.keep) * grid[0] + 1e-9)
        prompts = [prompt[: kept * grid[1] * grid[2]] for prompt in prompts]
    return prompts


def _text_prompt(value: Any, codec: "TextCodec", chat: bool) -> Tensor:
    if chat:
        from armodels.codecs.chat import encode_chat

        return encode_chat(codec, value)
    tokens = codec.encode(value)
    if len(tokens) or codec.start is not None:
        return tokens
    if codec.opening is None:
        raise UserError("This model has no start token, so it needs a prompt.")
    return torch.tensor([codec.opening])


def _end(options: SampleOptions, codec: Codec, prompt: int, limit: int | None) -> int:
    """A row's greatest length. `limit` is an image's or a spectrogram's."""
    length = options.length
    if length is None and codec.kind == "audio" and (options.seconds or limit is None):
        length = max(1, round((options.seconds or AUDIO_SECONDS) * codec.tokens_per_second))
    if limit is None:
        return prompt + (length or TEXT_LENGTH)
    if prompt + (length or 1) > limit:
        whole = "an image" if codec.kind == "image" else "the spectrogram"
        raise UserError(f"The prompt and the length come to more than the {limit:,} tokens of {whole}.")
    return prompt + length if length else limit


def _rules(options: SampleOptions, codec: Codec, prompt: Tensor) -> list[stopping.Rule]:
    rules = []
    if codec.kind == "text":
        text = cast("TextCodec", codec)
        if text.ends:
            rules.append(stopping.at_tokens(set(text.ends), "end"))
        if options.stop:
            decoder = text.decoder()
            decoder.push(prompt)
            rules.append(stopping.at_strings(options.stop, decoder.push_one))
    if options.stop_tokens:
        rules.append(stopping.at_tokens(set(options.stop_tokens), "stop_token"))
    if options.loop_ngram:
        rules.append(stopping.at_loop(options.loop_ngram, options.loop_repeats))
    return rules
