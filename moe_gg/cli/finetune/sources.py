"""Read the rows of a file or a dataset, each with a name by which its owner can find it.

`datasets` reads Parquet and whole datasets. It does not read JSON and CSV here, because it guesses types,
which turns the answer "007" into 7 and "2024-01-01" into a timestamp, and because its errors name no line.
"""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

import datasets
import pyarrow.parquet
from trl.trainer.utils import remove_none_values

from moe_gg.cli.text_files import read_file, read_utf8

Rows = Iterator[tuple[str, object]]
_COLUMNS = ("messages", "conversations", "prompt", "completion", "text")
_TEXT = (".txt", ".text", ".md", ".rst")


def _parsed(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}: not JSON at column {error.colno}: {error.msg}") from None


def _json(path: Path) -> Rows:
    """Reads one list of objects, or an object on each line. People give either of them either suffix."""
    text = read_utf8(path)
    if text.lstrip().startswith("[") or text.split("\n", 1)[0].strip() == "{":
        content = _parsed(text, path, 1)
        for number, row in enumerate(content if isinstance(content, list) else [content], 1):
            yield f"{path}, row {number}", row
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", _parsed(line, path, number)


def _csv(path: Path) -> Rows:
    """Reads a table. Its header shows which delimiter it has, and whether a space follows each."""
    text = read_utf8(path)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    first = text.lstrip().partition("\n")[0].lower()
    delimiter = max(
        "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|",
        key=lambda each: sum(name.strip('" ') in _COLUMNS for name in first.split(each)),
    )
    spaced = f"{delimiter} " in first
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1  # on which the next row starts
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != (header := header or cells):
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise csv.Error(f"it has {len(cells)} cells under a header of {len(header)}, {header}")
                yield f"{path}, line {line}", dict(zip(header, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Check its quotes") from None


def _text(path: Path) -> Rows:
    yield str(path), {"text": read_file(path)}


def _parquet(path: Path) -> Rows:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.read_table(file)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from error
    return _numbered(datasets.Dataset(table), str(path))


def _dataset(name: str, subset: str | None, split: str) -> Rows:
    if Path(name, "dataset_dict.json").exists():  # `save_to_disk` gives each split a folder.
        name = str(Path(name, split))
    try:
        if Path(name, "state.json").exists():
            return _numbered(datasets.load_from_disk(name), name)
        dataset = datasets.load_dataset(name, subset, split=split)
        if dataset.info.builder_name == "text":  # A folder of text files would give each line as a row.
            dataset = datasets.load_dataset(name, subset, split=split, sample_by="document")
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"{name} is no file, and does not load as a dataset: {error}") from error
    return _numbered(dataset, name)


def _numbered(dataset: datasets.Dataset, name: str) -> Rows:
    """Drops nulls at any depth: Arrow gives each object the keys of all others, even a tool's arguments."""
    return ((f"{name}, row {number}", remove_none_values(row)) for number, row in enumerate(dataset, 1))


_READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv}
_READERS |= {".parquet": _parquet} | dict.fromkeys(_TEXT, _text)


def rows_of(source: str, subset: str | None, split: str) -> Rows:
    """Yields each row's name and content. A file's suffix says how it is read."""
    path = Path(source)
    if not path.is_dir() and (reader := _READERS.get(path.suffix.lower())):
        return reader(path)
    if path.exists() and not path.is_dir():
        raise ValueError(f"cannot tell what {path} holds. Its name must end in one of {', '.join(_READERS)}")
    return _dataset(source, subset, split)
