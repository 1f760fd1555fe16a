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
RECORDS = {".jsonl", ".ndjson", ".json"}
TABLES = {".csv", ".tsv"}
SUFFIXES = PLAIN | RECORDS - {".json"} | TABLES  # in a folder, a .json is usually not data
BLOCK = 1 << 20
TITLE_ROWS = 10  # a spreadsheet's header may stand under a title


def suffix_of(path: Path) -> str:
    """Lower case, and for gzipped text that of the file inside."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() == ".gz" and inner in SUFFIXES | RECORDS else path.suffix.lower()


def read_blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text, with LF line ends. `encoding` is the data.encoding option, which a byte-order mark overrides."""
    advice = "Save it as UTF-8" + (", or name its encoding, as in data.encoding=windows-1252." if encoding else ".")
    encoding = encoding or "utf-8"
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


def read_text(path: Path) -> str:
    return "".join(read_blocks(path))


def read_documents(path: Path, encoding: str | None = None, field: str = "text") -> Iterator[tuple[int, Iterable[str]]]:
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
            raise UserError(f"{path}, line {number}, is not JSON Lines: {error.msg}.") from None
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
        rule = "A cell with a quotation mark must be quoted, and the mark doubled."
        raise UserError(f"{path}, line {skipped + reader.line_num}, is not valid CSV: {error}. {rule}") from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _header(path: Path, top: list[str], field: str) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names. Spreadsheets pick the delimiter by locale."""
    for number in range(1, len(top) + 1):
        # With one column there is no delimiter, and a spreadsheet needn't have quoted the commas.
        for delimiter in "\0" + ("\t,;" if suffix_of(path) == ".tsv" else ",;\t"):
            *above, cells = ([cell.strip().casefold() for cell in _cells(each, delimiter)] for each in top[:number])
            titles = all(sum(map(bool, row)) <= 1 and len(cells) > 1 for row in above if any(row))
            if field.casefold() in cells and titles:
                return number, delimiter, cells
    first = "".join(top).strip().partition("\n")[0][:80]
    raise UserError(f"{path} has no column '{field}'. Its first row is: {first}. Set data.text_field.")
