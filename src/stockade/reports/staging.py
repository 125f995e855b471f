"""Replacing several files of a folder so that, whenever the process dies, one whole result can be put there.

A staging folder holds the result in `new`. The files that it replaces go to `old`, which becomes `replaced` once all
are there. Until then a save is undone, and from then on it is completed.
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

# The reports leave first and arrive last, so a folder that shows one holds all that it describes.
_ORDER = {"report.html": 1, "report.json": 2}
_PREFIX = "stockade-unfinished-"  # not hidden, since after a kill it may hold the earlier result


@contextmanager
def staged(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder, whose content then takes the place of `names` in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(dir=folder, prefix=_PREFIX))
    try:
        with FileLock(staging / "lock"):
            (staging / "new").mkdir()
            yield staging / "new"
            (staging / "old").mkdir()
            for name in sorted(names, key=lambda name: -_ORDER.get(name, 0)):
                if os.path.lexists(folder / name):
                    (folder / name).rename(staging / "old" / name)
            (staging / "old").rename(staging / "replaced")
            _move_in(staging)
    finally:
        _move_in(staging)  # after an error or Ctrl-C
        shutil.rmtree(staging, ignore_errors=True)


def recover(folder: Path) -> None:
    """Undo or complete the saves that were killed. One that is still running holds its lock."""
    for staging in list(filter(_is_real_folder, folder.glob(f"{_PREFIX}*"))):
        with suppress(Timeout):
            with FileLock(staging / "lock", timeout=0):
                _move_in(staging)
            shutil.rmtree(staging, ignore_errors=True)


def _move_in(staging: Path) -> None:
    whole = staging / ("new" if (staging / "replaced").exists() else "old")
    if _is_real_folder(whole):
        for path in sorted(whole.iterdir(), key=lambda path: _ORDER.get(path.name, 0)):
            path.rename(staging.parent / path.name)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
