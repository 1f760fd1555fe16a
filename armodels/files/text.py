"""Text files, JSON Lines and CSV, plain or gzipped."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from armodels.core.errors import UserError

PLAIN = {".txt", ".text", ".md", ".rst"}
RECORDS = {".jsonl", ".ndjson"}
TABLES = {".csv", ".tsv"}
SUFFIXES = PLAIN | RECORDS | TABLES | {".gz"}


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """The file's text, with LF line ends. A byte-order mark overrides `encoding`."""
    if webencodings.lookup(encoding) is None:
        raise UserError(f"data.encoding={encoding} is not a known encoding. Try utf-8, utf-16 or windows-1252.")
    advice = "Save it as UTF-8, or name its encoding, as in data.encoding=windows-1252."
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        text: str = webencodings.decode(data, encoding, errors="strict")[0]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not {encoding} text (byte {error.start:,}). {advice}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL characters, so it is binary or not {encoding}. {advice}")
    return _unix_lines(text)


def read_documents(path: Path, encoding: str = "utf-8", field: str = "text") -> list[tuple[str, str]]:
    """(name, text) of each document that isn't empty: one for a plain file, one a record for the others."""
    text = read_text(path, encoding)
    suffix = _format(path)
    if suffix not in RECORDS | TABLES:
        return [(str(path), text)] if text else []
    records = _json_lines(path, text, field) if suffix in RECORDS else _table(path, text, field)
    return [(f"{path}:{line}", _unix_lines(value)) for line, value in records if value]


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that isn't blank, or for each record."""
    prompts = [text for _, text in read_documents(path)]
    if _format(path) not in RECORDS | TABLES:
        prompts = [line for text in prompts for line in text.split("\n") if line.strip()]
    if not prompts:
        raise UserError(f"{path} has no prompts.")
    return prompts


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_lines(path: Path, text: str, field: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number}, is not JSON: {error.msg}.") from None
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            fields = f" Its fields are: {', '.join(record)}." if isinstance(record, dict) else ""
            raise UserError(f"{path}, line {number}, has no text field '{field}'.{fields} Set data.text_field.")
        yield number, record[field]


def _table(path: Path, text: str, field: str) -> Iterator[tuple[int, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in ",;\t":  # spreadsheets pick one by locale; the right one shows the named column
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        try:
            header = [name.strip() for name in next((row for row in reader if any(row)), [])]
        except csv.Error:
            continue
        if field in header:
            break
    else:
        first = text.strip().partition("\n")[0][:80]
        raise UserError(f"{path} has no column '{field}' in its first row ({first}). Set data.text_field.")
    column = header.index(field)
    try:
        for row in reader:
            if any(row[len(header) :]) or (any(row) and len(row) <= column):
                raise UserError(f"{path}, line {reader.line_num}, has {len(row)} cells under {len(header)} columns.")
            if any(row):
                yield reader.line_num, row[column]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None
