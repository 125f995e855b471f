"""Parquet files as Hugging Face datasets writes them: a column of encoded images, and one of labels."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from stockade.core.errors import InputError, first_line, import_extra, require
from stockade.files.labels import parse_labels
from stockade.files.pictures import decode
from stockade.files.source import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    SPLITS,
    Job,
    Source,
    check_count,
    check_unpacked,
    find_column,
    some,
)


class _Columns(NamedTuple):
    image: str
    label: str | None
    class_names: list[str] | None


def open_parquet(shards: list[Path]) -> Source:
    _require_one_split(shards)
    with _opened(shards[0]) as file:
        columns = _columns(file.schema_arrow, shards[0])
    total, values, files = 0, [], []
    for shard in shards:
        with _opened(shard) as file:
            require(
                _columns(file.schema_arrow, shard) == columns,
                f"{shard} and {shards[0]} differ in their columns or class names. Give the shards of one data set.",
            )
            total += file.metadata.num_rows
            check_count(total, "The data")
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(sum(group.total_byte_size for group in groups), shard)
            if columns.label is not None:
                values += file.read([columns.label]).column(0).to_pylist()
            if f"{columns.image}.path" in (column.path for column in file.schema):
                files += file.read([f"{columns.image}.path"]).flatten().column(0).to_pylist()

    labels = None if columns.label is None else parse_labels(values, total, columns.class_names)
    notes = () if columns.label in (None, "label") else (f"The labels are the column {columns.label!r}.",)
    named = files if len(files) == total and all(files) else None
    return Source(total, functools.partial(_jobs, shards, columns.image), labels, named, notes)


def _require_one_split(shards: list[Path]) -> None:
    """A downloaded data set keeps training and test shards side by side."""
    kinds = {(shard.parent, *SPLITS.intersection(re.split(r"[\W_]", shard.stem.lower()))): shard for shard in shards}
    require(
        len(kinds) == 1,
        f"The Parquet files belong to several splits: {some([f'{s.parent.name}/{s.name}' for s in kinds.values()])}. "
        "Give one file, or a folder with the shards of one split.",
    )


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        # With a buffer, a row group is read page by page.
        with parquet.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{shard} is damaged or no Parquet file ({first_line(error)}). Copy it again.") from error


def _columns(schema: Any, shard: Path) -> _Columns:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {key: kind["names"] for key, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    encoded = [field.name for field in schema if re.match(r"(struct<.*bytes: )?(large_)?binary", str(field.type))]
    image = encoded[0] if len(encoded) == 1 else find_column(encoded, IMAGE_COLUMNS, shard)
    if image is None:
        raise InputError(
            f"{shard} has the columns {some(schema.names)}. It needs one of encoded images, named 'image'."
        )
    label = find_column(schema.names, LABEL_COLUMNS, shard)
    if label is None and (candidates := [key for key in class_names if key in schema.names]):
        require(len(candidates) == 1, f"{shard} has the columns {some(candidates)}. Name the one to use 'label'.")
        label = candidates[0]
    return _Columns(image, label, class_names.get(label))


def _jobs(shards: list[Path], column: str, chosen: list[int]) -> Iterator[Job]:
    wanted, start = set(chosen), 0
    for shard in shards:
        shard_start = start
        with _opened(shard) as file:
            for group in range(file.num_row_groups):
                indices = range(start, start + file.metadata.row_group(group).num_rows)
                start = indices.stop
                if wanted.isdisjoint(indices):
                    continue
                batches = file.iter_batches(16, row_groups=[group], columns=[column], use_threads=False)
                cells = (cell for batch in batches for cell in batch.column(0))
                for index, cell in zip(indices, cells, strict=True):
                    if index in wanted:
                        name = f"row {index - shard_start} of {shard}"
                        yield functools.partial(decode, stored_picture(cell.as_py(), shard.parent, name), name)


def stored_picture(cell: Any, folder: Path, name: str) -> Path | bytes:
    """Hugging Face stores an image as its file's bytes or, failing those, its path."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or (cell.get("path") and folder / cell["path"])
    require(isinstance(cell, bytes) or (isinstance(cell, Path) and cell.is_file()), f"There is no image in {name}.")
    return cell
