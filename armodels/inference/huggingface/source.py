"""A model's files, in a folder or on the Hub. Weights are downloaded only when asked for."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from armodels.core.errors import UserError

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # huggingface_hub reads it when imported

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
SMALL_FILES = [CONFIG, GENERATION, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, INDEX]


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    on_hub: bool

    @classmethod
    def open(cls, name: str) -> Self:
        if not name:
            raise UserError("hf: needs a model's name or a folder, as in hf:openai-community/gpt2.")
        if (folder := Path(name).expanduser()).is_dir():
            return cls(name, folder, on_hub=False)
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        with _hub_errors(name), disable_progress_bars():
            return cls(name, Path(snapshot_download(name, allow_patterns=SMALL_FILES)), on_hub=True)

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def path(self, file: str) -> Path:
        if self.on_hub and not self.has(file) and file not in SMALL_FILES:
            from huggingface_hub import hf_hub_download

            with _hub_errors(self.name, file):  # a snapshot's folder is named after its commit
                return Path(hf_hub_download(self.name, file, revision=self.folder.name))
        if not self.has(file):
            raise _missing(self.name, file)
        return self.folder / file

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise self.damaged(file) from None

    def json(self, file: str, required: bool = False) -> dict[str, Any]:
        if not (required or self.has(file)):
            return {}
        try:
            contents = json.loads(self.text(file))
        except json.JSONDecodeError:
            raise self.damaged(file) from None
        if not isinstance(contents, dict):
            raise self.damaged(file)
        return contents

    def damaged(self, file: str) -> UserError:
        return UserError(f"{self.folder / file} is truncated or damaged.")


def _missing(name: str, file: str) -> UserError:
    advice = " Loading it in transformers and calling save_pretrained writes one." * (file in (TOKENIZER, WEIGHTS))
    return UserError(f"hf:{name} has no {file}.{advice}")


@contextmanager
def _hub_errors(name: str, file: str = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise UserError(f"There is no folder at {name}.") from None
    except errors.GatedRepoError:
        raise UserError(f"hf:{name} is gated. Accept its terms on Hugging Face, then set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"hf:{name} is neither a folder nor a public model. For a private one, set HF_TOKEN.") from None
    except errors.LocalEntryNotFoundError:
        raise UserError(
            f"hf:{name} is not a folder, and can't be downloaded. Check the name and the connection."
        ) from None
    except errors.EntryNotFoundError:
        raise _missing(name, file) from None
    except errors.HfHubHTTPError as error:
        raise UserError(f"hf:{name} can't be downloaded: {str(error).strip().splitlines()[0]}") from None
