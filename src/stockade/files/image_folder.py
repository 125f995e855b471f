"""Listing a folder of class folders, or a flat folder of images."""

import functools
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stockade.core.errors import require
from stockade.files.pictures import file_jobs
from stockade.files.source import SPLITS, Labels, Source, some

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
# By suffix, or by whole name. Any other file must decode, so that an image in a rare format is never left out.
_NOT_IMAGES = {
    *("txt", "csv", "tsv", "json", "jsonl", "xml", "xmp", "yaml", "yml", "toml", "ini", "log", "md", "rst", "html"),
    *("pdf", "xls", "xlsx", "docx", "py", "ipynb", "sh", "zip", "tar", "gz", "tgz", "pt", "pth", "safetensors"),
    *("readme", "license", "licence", "notice", "makefile"),
}


def list_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The relative paths of all visible files, in the same order on every system."""
    real = folder.resolve()
    require(real not in above, f"{folder} links to a folder above it. Remove the link.")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{file}" for file in list_files(folder / entry.name, above | {real}))
        else:
            require(entry.is_file(), f"{entry.path} is a broken link, or no ordinary file. Repair or remove it.")
            yield entry.name


def open_folder(folder: Path, listing: list[str]) -> Source:
    skipped = [file for file in listing if not _may_be_image(file)]
    files = [file for file in listing if _may_be_image(file)]
    require(files, f"{folder} holds no images. Give a folder of class folders, a CSV, Parquet or .npz file.")
    notes = (f"Files that are not images were skipped: {some(skipped)}.",) if skipped else ()
    loose = [file for file in files if "/" not in file]
    labels = None
    if len(loose) < len(files):
        require(not loose, f"{folder} has class folders, but also {some(loose)} outside them. Move or remove those.")
        labels = _labels(folder, files)
    return Source(len(files), functools.partial(file_jobs, folder, files), labels, files, notes)


def _labels(folder: Path, files: list[str]) -> Labels:
    values = [file.partition("/")[0] for file in files]
    splits = sorted(name for name in set(values) if name.casefold() in SPLITS)
    # One such name among others is a class: a train, say.
    require(
        len(splits) < min(2, len(set(values))),
        f"The folders {some(splits)} in {folder} look like splits, not classes. Give one of them as the data.",
    )
    names = tuple(entry.name for entry in _visible(folder) if entry.is_dir())  # an empty folder is a class too
    return Labels(np.array(values), names, lambda index: str(folder / values[index]))


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))


def _may_be_image(file: str) -> bool:
    return file.rpartition("/")[2].rpartition(".")[2].lower() not in _NOT_IMAGES
