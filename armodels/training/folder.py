"""The run folder: claiming it, locking it, and its plain files."""

import csv
import io
import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from armodels.core.errors import UserError
from armodels.files.atomic import replacing
from armodels.files.text import read_text
from armodels.training.settings import Settings

TOKENIZER = "tokenizer"  # the first stage of model=vq_transformer: a run folder inside the run's own


def fresh_folder(out: Path | None, stem: str) -> Path:
    """`out` if it is new or empty, or by default a new folder under runs/. An earlier run is never overwritten."""
    if out is None:
        base = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            out = Path("runs", base if number == 1 else f"{base}-{number}").absolute()
            with suppress(FileExistsError):
                out.parent.mkdir(exist_ok=True)
                out.mkdir()
                return out
            if not out.parent.is_dir():
                raise UserError(f"{out.parent} is a file. Choose a run folder with out=.")
    assert out is not None
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        hint = f", or continue it with resume={out}" if (out / "config.yaml").exists() else ""
        raise UserError(f"{out} already exists and isn't empty. Choose another out={hint}.")
    out.mkdir(parents=True, exist_ok=True)
    return out


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, source: str | Path) -> "RunFolder":
        """The run that a folder, or one of its checkpoints, belongs to."""
        path = Path(source).expanduser().absolute()
        path = path.parent.parent if path.is_file() and path.suffix == ".ckpt" else path
        if not (path / "config.yaml").is_file():
            raise UserError(f"There is no run to resume at {source}. To start from a checkpoint's weights, use init=.")
        return cls(path)

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    @contextmanager
    def held(self) -> Iterator[None]:
        """The system drops the lock when its process dies, however that happens."""
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"A live run is using {self.path}.") from None
        with lock:
            yield

    def write_settings(self, settings: Settings) -> None:
        with replacing(self.path / "config.yaml") as file:
            yaml.safe_dump(
                settings.model_dump(mode="json"), file, encoding="utf-8", allow_unicode=True, sort_keys=False
            )

    def read_settings(self) -> Settings:
        """Without `network`: a run folder may be someone else's, and mustn't choose code to run."""
        path = self.path / "config.yaml"
        try:
            return Settings.parse(yaml.safe_load(read_text(path)) | {"out": self.path, "network": None})
        except (yaml.YAMLError, TypeError):
            raise UserError(f"{path} is not a valid run config.") from None

    def read_metrics(self) -> list[dict[str, float]]:
        path = self.path / "metrics.csv"
        lines = read_text(path).splitlines(keepends=True) if path.exists() else []
        rows = csv.DictReader(line for line in lines if line.endswith("\n"))  # a kill can leave half a line
        try:
            return [
                {"step": float(row["step"])} | {name: float(value) for name, value in row.items() if value}
                for row in rows
            ]
        except (KeyError, ValueError, TypeError):
            raise UserError(f"{path} isn't as armodels wrote it. Move it away, and a new one is begun.") from None


class MetricsFile:
    """metrics.csv: a row for each logged step. Rows after `step` belong to work that was lost, and are dropped."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.path = folder.path / "metrics.csv"
        self.rows: list[dict[str, Any]] = [
            row | {"step": int(row["step"])} for row in folder.read_metrics() if row["step"] <= step
        ]
        self.columns: list[str] = []
        self.path.touch()  # from here on, the folder holds a run

    def add(self, row: Mapping[str, float]) -> None:
        self.rows.append(dict(row))
        if row.keys() <= set(self.columns):
            with self.path.open("a", newline="") as file:
                csv.DictWriter(file, self.columns).writerow(row)
            return
        self.columns = list(dict.fromkeys(name for each in self.rows for name in each))
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns)
        writer.writeheader()
        writer.writerows(self.rows)
        with replacing(self.path) as whole:
            whole.write(text.getvalue().encode())
