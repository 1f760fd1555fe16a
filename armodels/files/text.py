"""Text files, JSON Lines and CSV, plain or gzipped. They are read in blocks, so their size doesn't matter."""

import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import webencodings

from armodels.core.errors import UserError

PLAIN = {".txt", ".text", ".md", ".rst"}
RECORDS = {".jsonl", ".ndjson"}
TABLES = {".csv", ".tsv"}
SUFFIXES = PLAIN | RECORDS | TABLES
BLOCK = 1 << 20
TITLE_ROWS = 10  # a spreadsheet's header may stand under a title


def suffix_of(path: Path) -> str:
    """Lower case, and for gzipped text that of the file inside."""
    inner = Path(path.stem).suffix.lower() or ".txt"
    return inner if path.suffix.lower() == ".gz" and inner in SUFFIXES else path.suffix.lower()


def read_blocks(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """The file's text, with LF line ends. A byte-order mark overrides `encoding`."""
    if webencodings.lookup(encoding) is None:
        raise UserError(f"data.encoding={encoding} is not a known encoding. Try utf-8, utf-16 or windows-1252.")
    advice = "Save it as UTF-8, or name its encoding, as in data.encoding=windows-1252."
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for block in webencodings.iter_decode(iter(partial(file.read, BLOCK), b""), encoding, errors="strict")[0]:
                if "\0" in block:
                    raise UserError(f"{path} holds NUL characters, so it is binary or not {encoding}. {advice}")
                yield newlines.decode(block)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not {encoding} text (it has the byte {error.object[error.start]:#x}). {advice}"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from None
    yield newlines.decode("", final=True)


def read_text(path: Path, encoding: str = "utf-8") -> str:
    return "".join(read_blocks(path, encoding))


def read_documents(path: Path, encoding: str = "utf-8", field: str = "text") -> Iterator[tuple[int, Iterable[str]]]:
    """Each document's line number and blocks of text. A plain file is one document, numbered 0."""
    blocks = read_blocks(path, encoding)
    if suffix_of(path) not in RECORDS | TABLES:
        yield 0, blocks
        return
    for line, value in (_json_lines if suffix_of(path) in RECORDS else _table)(path, _lines(blocks), field):
        yield line, [value.replace("\r\n", "\n").replace("\r", "\n")]


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that isn't blank, or for each record."""
    texts = ((line, "".join(blocks)) for line, blocks in read_documents(path))
    prompts = [prompt for line, text in texts for prompt in ([text] if line else text.split("\n")) if prompt.strip()]
    if not prompts:
        raise UserError(f"{path} has no prompts.")
    return prompts


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *whole, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in whole)
    yield rest


def _json_lines(path: Path, lines: Iterator[str], field: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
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


def _table(path: Path, lines: Iterator[str], field: str) -> Iterator[tuple[int, str]]:
    csv.field_size_limit(2**31 - 1)
    top = list(itertools.islice(lines, TITLE_ROWS))
    skipped, delimiter, header = _header(path, top, field)
    if header.count(field.casefold()) > 1:
        raise UserError(f"{path} has more than one column named '{field}'.")
    column = header.index(field.casefold())
    reader = csv.reader(itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True)
    try:
        for row in filter(lambda row: any(map(str.strip, row)), reader):
            number = skipped + reader.line_num
            if any(row[len(header) :]) or len(row) <= column:
                raise UserError(f"{path}, line {number}, has {len(row)} cells under {len(header)} columns.")
            yield number, row[column]
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + reader.line_num}, is not valid CSV: {error}.") from None


def _header(path: Path, top: list[str], field: str) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names. Spreadsheets pick the delimiter by locale."""
    for number, line in enumerate(top, 1):
        for delimiter in "\t,;" if suffix_of(path) == ".tsv" else ",;\t":
            names = [name.strip().casefold() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if field.casefold() in names:
                return number, delimiter, names
    first = "".join(top).strip().partition("\n")[0][:80]
    raise UserError(f"{path} has no column '{field}'. Its first row is: {first}. Set data.text_field.")
