"""A CSV of image paths and labels, as people and spreadsheets save it."""

import csv
import functools
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stockade.core.errors import InputError, require
from stockade.files.class_names import read_text
from stockade.files.pictures import file_jobs
from stockade.files.source import IMAGE_COLUMNS, LABEL_COLUMNS, Labels, Source, find_column, plain, some

_PATH_COLUMNS = ("path", "file", "filename", "filepath", "imagepath", "imagefile", "imagename", *IMAGE_COLUMNS)
_NEVER_LABELS = ("", "id", "imageid", "index", "idx", "no", "row", "unnamed0", "split", "fold")  # "": pandas' index
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|heic|jp2|p[bgpn]m)$", re.IGNORECASE)
_OPENING_ROWS = 50  # in which the table must begin


class _Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def open_table(path: Path) -> Source:
    text = read_text(path)
    delimiter = max(",;\t| ", key=lambda candidate: _fit(path, text, candidate))
    titles, header, rows = _split(path, list(_rows(path, text, delimiter, strict=True)))
    path_column = _path_column(path, header, rows)
    label_column = _label_column(path, header, rows, path_column)

    notes = []
    if titles:
        notes.append(f"In {path.name}, {some([delimiter.join(row.cells) for row in titles])} was skipped as a title.")
    if header and label_column is not None and plain(header.cell(label_column)) != "label":
        notes.append(f"The labels are the column headed {header.cell(label_column)!r}, on line {header.line}.")

    files, values = [], []
    seen: dict[str, tuple[int, str]] = {}
    width = len((header or rows[0]).cells)
    for row in rows:
        where = f"{path}, line {row.line}"
        require(
            len(row.cells) <= width,
            f"{where} has {len(row.cells)} cells, not {width}. Put quotes around a name that contains {delimiter!r}.",
        )
        require(row.cell(path_column), f"{where} has no path. Fill it in, or remove the line.")
        file = _find(path, row.cell(path_column))
        if file is None:
            raise InputError(f"{where}: there is no file {row.cell(path_column)!r}. Paths start at the CSV's folder.")
        label = "" if label_column is None else row.cell(label_column)
        require(label or label_column is None, f"{where} has no label. Fill it in, or remove the line.")
        line, earlier = seen.setdefault(file, (row.line, label))
        require(label == earlier, f"{where} labels {file} {label!r}, but line {line} says {earlier!r}. Keep one.")
        files.append(file)
        values.append(label)
    if len(seen) < len(files):
        notes.append(f"{len(files) - len(seen)} line(s) of {path.name} repeat an image, which counts each time.")

    labels = (
        None if label_column is None else Labels(np.array(values), None, lambda at: f"{path}, line {rows[at].line}")
    )
    return Source(len(files), functools.partial(file_jobs, path.parent, files), labels, files, tuple(notes))


def _rows(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, line {line} is not valid CSV ({error}). Check its quotation marks.") from error


def _fit(path: Path, text: str, delimiter: str) -> tuple[int, int]:
    """How well a delimiter cuts out paths: of files that exist, and else of any images."""
    rows = list(itertools.islice(_rows(path, text[: 2**20], delimiter, strict=False), _OPENING_ROWS))
    return (
        sum(any(_find(path, cell) for cell in row.cells) for row in rows),
        sum(len(row.cells) > 1 and any(map(_IMAGE_SUFFIX.search, row.cells)) for row in rows),
    )


def _find(table: Path, written: str) -> str | None:
    """The file's path as it is on disk, where slashes and the encoding of accents may differ."""
    forward = written.replace("\\", "/")
    spellings = (written, forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward))
    # Unlike Path.is_file, isfile takes any text, however long.
    return next((file for file in spellings if os.path.isfile(table.parent / file)), None)  # noqa: PTH113


def _path_cells(table: Path, row: _Row) -> list[int]:
    """The columns that name a file or, if none does, look as if they should."""
    found = [column for column, cell in enumerate(row.cells) if cell != table.name and _find(table, cell)]
    return found or [column for column, cell in enumerate(row.cells) if _IMAGE_SUFFIX.search(cell)]


def _split(path: Path, rows: list[_Row]) -> tuple[list[_Row], _Row | None, list[_Row]]:
    """Title lines, the header if there is one, and the rows of images."""
    start = next((at for at, row in enumerate(rows[:_OPENING_ROWS]) if _path_cells(path, row)), None)
    if start is None:
        raise InputError(f"{path} has no column of image paths. Write lines such as: images/001.png,cat")
    above = range(start - 1, -1, -1)
    named = [at for at in above if any(plain(cell) in (*_PATH_COLUMNS, *LABEL_COLUMNS) for cell in rows[at].cells)]
    header = next(iter(named or [at for at in above[:1] if len(rows[at].cells) >= len(rows[start].cells)]), None)
    if header is None:
        return rows[:start], None, rows[start:]
    # A "header" that shares a label with the rows below is a row with a mistyped path, and must not be lost.
    if not named and any(
        cell and cell == row.cell(at) for row in rows[start:] for at, cell in enumerate(rows[header].cells)
    ):
        return rows[:header], None, rows[header:]
    return rows[:header], rows[header], rows[header + 1 :]


def _path_column(path: Path, header: _Row | None, rows: list[_Row]) -> int:
    columns = next(filter(None, (_path_cells(path, row) for row in rows)))
    if len(columns) == 1:
        return columns[0]
    heading = header and find_column([header.cell(column) for column in columns], _PATH_COLUMNS, path)
    if not header or not heading:
        raise InputError(f"{path} has {len(columns)} columns of paths. Head the one to use with 'path'.")
    return header.cells.index(heading)


def _label_column(path: Path, header: _Row | None, rows: list[_Row], path_column: int) -> int | None:
    if header is None:
        width = max(len(row.cells) for row in rows)
        others = [column for column in range(width) if any(row.cell(column) for row in rows)]
    else:
        if heading := find_column(header.cells, LABEL_COLUMNS, path):
            return header.cells.index(heading)
        others = [column for column, cell in enumerate(header.cells) if plain(cell) not in _NEVER_LABELS]
    others = [column for column in others if column != path_column]
    require(len(others) < 2, f"Which column of {path} holds the labels? Give it a header line with 'path' and 'label'.")
    return others[0] if others else None
