"""The TOML file that `compare` reads. It never makes code run, unless the call names that code."""

import difflib
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stockade import zoo
from stockade.core.errors import InputError, require

_LARGEST = 2**20  # bytes
_TEXT, _TEXTS, _COUNT, _NUMBER = "text", "text or a list of texts", "a whole number", "a number"
_NUMBERS, _COUNTS, _SWITCH, _BUDGET = "a number or a list", "a whole number or a list", "true or false", "a budget"
_CLASS = "a class's number or name"
_KINDS = {
    **dict.fromkeys(("name", "method", "model", "weights", "data", "test_data", "extra_data", "classes"), _TEXT),
    **dict.fromkeys(("norm", "optimiser", "schedule", "logits", "teacher_weights"), _TEXT),
    **dict.fromkeys(("shadow", "references", "trusted", "head", "substitute", "guard_data"), _TEXT),
    **dict.fromkeys(("with", "teacher", "guards", "defences"), _TEXTS),
    **dict.fromkeys(("epochs", "batch_size", "limit", "first", "audited", "shadow_limit", "head_epochs"), _COUNT),
    **dict.fromkeys(("minutes", "rate", "weight_decay", "false_alarms"), _NUMBER),
    **dict.fromkeys(("mean", "std", "teacher_mean", "teacher_std"), _NUMBERS),
    **dict.fromkeys(("seeds", "size", "queries"), _COUNTS),
    "augment": _SWITCH,
    "eps": _BUDGET,
    "target": _CLASS,
}
_TYPES: dict[str, list[type]] = {
    _TEXT: [str],
    _TEXTS: [str],
    _COUNT: [int],
    _COUNTS: [int],
    _SWITCH: [bool],
    _CLASS: [int, str],
    _BUDGET: [int, float, str],
}
DATA_KEYS = ("data", "test_data", "extra_data", "shadow", "references", "trusted", "guard_data")
_LISTS = (_TEXTS, _NUMBERS, _COUNTS)
_FOR_ALL = ("data", "test_data", "norm", "eps", "seeds", "limit", "first", "classes")  # or the rows would not compare


@dataclass(frozen=True)
class Experiment:
    shared: dict[str, Any]
    runs: list[dict[str, Any]]  # each one's own settings
    bases: list[dict[str, Any]]  # models that are trained first, for rows to name
    attacks: list[dict[str, Any]]  # further columns


class _Place(NamedTuple):
    folder: Path
    trusted: set[Path]
    bases: list[Any]  # their names


def read_experiment(file: str | Path, trusted: Collection[str | Path] = ()) -> Experiment:
    """Paths in the file are relative to its folder. `trusted` are the Python files that it may name."""
    path = Path(file).expanduser()
    require(path.is_file(), f"There is no file {file}. Check the path.")
    require(path.stat().st_size <= _LARGEST, f"{file} is over 1 MiB, so it is no experiment. Check the path.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = """Text and fractions need straight quotes, as in eps = "8/255"; paths need / or single quotes."""
        raise InputError(f"{file} is not valid TOML: {error}. {hint}") from None

    rows, bases, attacks = (_section(table, name, file) for name in ("run", "base", "attack"))
    names = [base.get(key) for base in bases for key in base if key.lower() == "name"]
    place = _Place(path.parent, {Path(one).expanduser().resolve() for one in trusted}, names)
    shared = _settings(table, f"{file}", place)
    require("name" not in shared, f"{file}: name belongs to one [[run]].")

    def read(kind: str, entries: list[dict[str, Any]], needed: Sequence[str], barred: Collection[str]) -> list[Any]:
        own = [_settings(entry, f"{file}, {kind} {number}", place) for number, entry in enumerate(entries, 1)]
        for number, entry in enumerate(own, 1):
            missing = ", ".join(key for key in needed if key not in entry)
            misplaced = ", ".join(key for key in entry if key in barred)
            require(not missing, f"{file}, {kind} {number} needs {missing}.")
            require(
                not misplaced,
                f"{file}, {kind} {number}: {misplaced} must be the same for all. Move it above the first section.",
            )
        return own

    # Some guards work on simple images only, an encoder serves many tasks, and thieves have different pools.
    # So those rows may differ in data, and in seeds.
    apart = any(key.lower() in ("guards", "shadow", "queries") for row in (shared, *rows) for key in row)
    return Experiment(
        shared,
        read("run", rows, (), () if apart else _FOR_ALL),
        read("base", bases, ("name", "data"), ("seeds", "guards")),
        read("attack", attacks, ("method",), _KINDS.keys() - {"name", "method", "with", "norm", "eps"}),
    )


def _section(table: dict[str, Any], name: str, file: str | Path) -> list[dict[str, Any]]:
    """Take the entries written as [[name]] out of the table."""
    keys = [key for key in table if key.lower() in (name, f"{name}s")]
    require(len(keys) <= 1, f"{file} has both {' and '.join(keys)}. Write each as [[{name}]].")
    entries = table.pop(keys[0]) if keys else []
    require(
        isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries),
        f"{file}: write each {name} as [[{name}]].",
    )
    return entries


def _settings(table: dict[str, Any], where: str, place: _Place) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        guesses = difflib.get_close_matches(key, _KINDS, n=1)
        hint = f"Did you mean {guesses[0]}?" if guesses else f"There are: {', '.join(sorted(_KINDS))}."
        require(key in _KINDS, f"{where}: there is no setting {written!r}. {hint}")
        require(key not in settings, f"{where}: {key} is given twice. Keep one.")
        kind = _KINDS[key]
        items = value if isinstance(value, list) and kind in _LISTS else [value]
        fits = all(type(item) in _TYPES.get(kind, [int, float]) for item in items)
        require(fits, f"{where}: {key} must be {kind}, not {value!r}.")
        items = [_located(key, item.strip(), where, place) if isinstance(item, str) else item for item in items]
        settings[key] = items if kind in _LISTS else items[0]
    return settings


def _located(key: str, text: str, where: str, place: _Place) -> str:
    folder = place.folder
    if key in ("model", "teacher") and text in place.bases:
        return text
    if key in ("weights", "teacher_weights", "classes", *DATA_KEYS):
        return str(folder / Path(text).expanduser())
    if key in ("method", "with", "guards", "head", "defences", "model", "teacher", "substitute") and ".py:" in text:
        file, _, rest = text.rpartition(".py:")
        code = (folder / Path(f"{file}.py").expanduser()).resolve()
        require(
            code in place.trusted,
            f"{where} names code, which a file never runs unasked. If you trust it, add --trust {code}",
        )
        return f"{folder / Path(file).expanduser()}.py:{rest}"
    if (
        key in ("model", "teacher", "substitute")
        and not zoo.knows(text)
        and (folder / Path(text).expanduser()).exists()
    ):
        path = str((folder / Path(text).expanduser()).absolute())
        require(".py:" not in path, f"{where}: the path {path} would be read as code. Rename it.")
        return path
    return text
