"""From labels as the input gives them to the model's class indices."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from stockade.core.errors import InputError, first_line, require
from stockade.files.arrays import as_array
from stockade.files.class_names import composed, folded, match_names
from stockade.files.source import Array, Labels, some

_LIST_THEM = "List the model's classes in order, one name a line and no title, and pass that file as --classes."


class Classes(NamedTuple):
    """What is known about the model's classes."""

    names: tuple[str, ...] | None
    from_user: bool  # as opposed to the model's card


class Assignment(NamedTuple):
    indices: Array  # the class of each image; empty without labels
    names: tuple[str, ...] | None  # by class index
    notes: tuple[str, ...] = ()


def parse_labels(
    values: Any, count: int, names: Iterable[object] | None = None, place: Callable[[int], str] = "image {}".format
) -> Labels:
    """One integer or name for each of `count` images, from those, a column of them, or one-hot rows."""
    try:
        array = as_array(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The labels form no array ({first_line(error)}). Give one integer for each image.") from error
    require(
        array.ndim in (1, 2) and len(array) == count,
        f"There are {count} images, but the labels have the shape {array.shape}. Give one label for each image.",
    )
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.dtype.kind == "O":  # from pandas, or with None among them
        _refuse(np.array([not isinstance(value, str | int | float) for value in array]), array, place, "is no label")
        array = np.array(array.tolist())
    if array.dtype.kind in "US" and array.ndim == 1:
        return Labels(np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array, None, place)
    require(array.dtype.kind in "biuf", f"The labels are of type {array.dtype}. Give one integer for each image.")
    if array.ndim == 2:
        _refuse(((array == 1).sum(1) != 1) | ((array != 0).sum(1) != 1), array, place, "is not one-hot")
        array = array.argmax(1)
    if array.dtype.kind == "f":
        _refuse(~np.isfinite(array) | (array != array.round()), array, place, "is no class index")
    return Labels(array.astype(np.int64), None if names is None else tuple(map(str, names)), place)


def assign(labels: Labels | None, classes: Classes) -> Assignment:
    """Everything that needs no look at the model, so that it can fail before any image is decoded."""
    if labels is None:
        return Assignment(np.empty(0, np.int64), classes.names)
    assignment = _of_text(labels, classes) if labels.values.dtype.kind == "U" else _of_integers(labels, classes)
    _refuse(assignment.indices < 0, labels.values, labels.place, "is negative")
    return assignment


def check_class_count(labels: Labels | None, assignment: Assignment, classes: Classes, count: int | None) -> None:
    """Hold labels and names to the model's number of classes, where it is known."""
    names = assignment.names
    if names is not None and count not in (None, len(names)):
        if classes.names is not None:
            owner = "--classes lists" if classes.from_user else "The model comes with"
            raise InputError(f"{owner} {len(names)} names, but the model has {count} classes. {_LIST_THEM}")
        raise InputError(
            f"The data has {len(names)} classes ({some(names)}), but the model has {count} and no names to match "
            f"them to. {_LIST_THEM}"
        )
    count = count if names is None else len(names)
    if labels is not None and count is not None:
        problem = f"is too high for {count} classes, which count from 0 to {count - 1}"
        _refuse(assignment.indices >= count, labels.values, labels.place, problem)


def note_on_unused(assignment: Assignment) -> tuple[str, ...]:
    """With no model to count the classes, a title in the class file would shift every name unnoticed."""
    used = set(np.unique(assignment.indices).tolist())
    unused = [name for index, name in enumerate(assignment.names or ()) if index not in used]
    if not (used and unused):
        return ()
    return (f"--classes lists {some(unused)}, which no image has. If its first line is a title, remove that.",)


def _refuse(bad: Array, values: Array, place: Callable[[int], str], problem: str) -> None:
    if bad.any():
        at = int(bad.argmax())
        shown = repr(values[at : at + 1].tolist()[0])[:60]
        raise InputError(f"The label {shown} ({place(at)}) {problem}. Correct it, or leave that image out.")


def _of_integers(labels: Labels, classes: Classes) -> Assignment:
    """Class indices, unless the input's own class names show that the model numbers the classes otherwise."""
    own, known = labels.names, classes.names
    if own is None and known and are_other_numbers(known):
        note = "The labels were read as class indices, although the model's class names are numbers too."
        return Assignment(labels.values, known, (note,))
    if own is None or known is None or own == known:
        return Assignment(labels.values, known or own)
    outside = (labels.values < 0) | (labels.values >= len(own))
    _refuse(outside, labels.values, labels.place, f"is not among the data's {len(own)} classes")

    matches = match_names(own, known)
    moved = [index for index, match in enumerate(matches) if match and index not in match]
    is_one_to_one = all(len(match) == 1 for match in matches) and len({match[0] for match in matches}) == len(own)
    # Lists of ImageNet's names disagree on a few namesakes, such as crane and maillot.
    if len(own) == len(known) and not is_one_to_one and len(moved) <= len(own) // 200:
        strange = [name for name, match in zip(own, matches, strict=True) if not match]
        note = f"The labels were read as class indices, although the model has no class named {some(strange)}."
        return Assignment(labels.values, known, (note,) if strange else ())
    indices = _by_name(labels._replace(values=np.array(own)[labels.values]), known).indices
    note = "The labels were renumbered by class name, since the model lists the classes in another order."
    return Assignment(indices, known, (note,) if (indices != labels.values).any() else ())


def _of_text(labels: Labels, classes: Classes) -> Assignment:
    _refuse(labels.values == "", labels.values, labels.place, "is empty")
    distinct, positions = np.unique(labels.values, return_inverse=True)
    numbers = [_integer(label) for label in distinct.tolist()]
    if None in numbers:
        return _in_sorted_order(labels) if classes.names is None else _by_name(labels, classes.names)

    as_indices = np.array(numbers, dtype=np.int64)[positions]
    if classes.names is None or not set(numbers) <= set(map(_integer, classes.names)):
        return _of_integers(Labels(as_indices, None, labels.place), classes)
    # The model's class names are these numbers too, as after training on folders 1, 2, 3 or 0, 1, 10, 2.
    canonical = [name if _integer(name) is None else str(_integer(name)) for name in classes.names]
    as_names = _by_name(labels._replace(values=as_indices.astype(str)), tuple(canonical)).indices
    if (as_names == as_indices).all():
        return Assignment(as_indices, classes.names)
    are_folders = labels.names is not None
    require(
        are_folders or classes.from_user or as_indices.min() < 0 or as_indices.max() >= len(classes.names),
        f"The labels could be class indices or the model's class names, which are {some(classes.names)}. Pass "
        "--classes with those names to match by name, or with 0, 1, 2 and so on to use indices.",
    )
    return Assignment(as_names, classes.names, ("The labels were read as class names, not as class indices.",))


def _by_name(labels: Labels, names: tuple[str, ...]) -> Assignment:
    distinct, firsts, positions = np.unique(labels.values, return_index=True, return_inverse=True)
    matches = match_names(distinct.tolist(), names)
    inexact = []
    found = zip(distinct.tolist(), firsts.tolist(), matches, strict=True)
    # Numbers last: among class indices, the fault is the one cell that says N/A.
    for label, first, match in sorted(found, key=lambda one: _integer(one[0]) is not None):
        subject = f"The label {label[:60]!r} ({labels.place(first)})"
        require(match, f"{subject} is none of the model's classes: {some(names)}. Rename it, or pass --classes.")
        require(
            len(match) == 1,
            f"{subject} fits {len(match)} classes: {some([f'{index}: {names[index]}' for index in match])}. "
            "Use class indices as labels, or pass --classes with names that differ.",
        )
        if composed(label) != composed(names[match[0]]):
            inexact.append(f"{label} = {names[match[0]]}")
    notes = (f"Labels were matched to class names that are written otherwise: {some(inexact)}.",) if inexact else ()
    return Assignment(np.array([match[0] for match in matches], dtype=np.int64)[positions], names, notes)


def _in_sorted_order(labels: Labels) -> Assignment:
    """The data's own names become the classes. A stray spelling would add a class and shift the others."""
    names = tuple(sorted({composed(name) for name in labels.names or np.unique(labels.values).tolist()}))
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(folded(name), name)
        require(other == name, f"Are {other!r} and {name!r} one class? Spell them alike, or pass --classes.")
    numeric = [name for name in names if re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", name, re.IGNORECASE)]
    if numeric:
        stray = next(name for name in names if _integer(name) is None)
        at = np.flatnonzero(labels.values == stray)
        where = f" ({labels.place(int(at[0]))})" if len(at) else ""
        raise InputError(
            f"Among labels that are numbers, {stray!r}{where} is no class index. Correct it, or pass --classes."
        )
    note = f"The classes were numbered in the sorted order of their names: {some(names)}."
    return _by_name(labels, names)._replace(notes=(note,))


def _integer(text: str) -> int | None:
    """Spreadsheets and pandas may write 3 as 3.0 or 3,00. Three zeros could be a thousand, and are left alone."""
    number = re.fullmatch(r"([-+]?[0-9]{1,18})(?:[.,]00?)?", text)
    return int(number[1]) if number else None


def are_other_numbers(names: tuple[str, ...]) -> bool:
    return all(name.isdecimal() for name in names) and any(int(name) != index for index, name in enumerate(names))
