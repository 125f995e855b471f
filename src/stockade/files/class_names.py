"""Lists of class names, and finding a label in one."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stockade.core.errors import InputError, import_extra, require
from stockade.files.source import MAX_TABLE_BYTES

_HEADING = re.compile(r"(?:(?:id|index|names?|labels?|class(?:es)?|category|categories)[\W_]*){1,4}|sep=.?", re.I)
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_text(path: Path) -> str:
    try:
        require(path.stat().st_size <= MAX_TABLE_BYTES, f"{path} is over {MAX_TABLE_BYTES >> 30} GiB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from error
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}. Check the path.") from error


def read_classes(classes: str | Path | Sequence[str]) -> tuple[str, ...]:
    """Names by class index, from a sequence or from a file with one name a line."""
    if isinstance(classes, str | Path):
        names, where = _file_names(Path(classes).expanduser()), f"{classes}, line"
    else:
        names, where = tuple(str(name).strip() for name in classes), "classes, entry"
    require(names, "classes is empty. List the model's class names in order.")
    if "" in names:  # skipping it might shift every later class
        raise InputError(f"{where} {names.index('') + 1} is empty. Give one name for each class, in the model's order.")
    return names


def _file_names(path: Path) -> tuple[str, ...]:
    """A spreadsheet pads lines with separators, quotes those with a comma, and often has a column of indices."""
    lines = [line.strip().rstrip(",;") for line in read_text(path).rstrip(",; \t\n").split("\n")]
    require(
        not _HEADING.fullmatch(lines[0]),
        f"{path} begins with the heading {lines[0]!r}. Remove it or, if it is the first class, put it in quotes.",
    )
    numbered = [match for line in lines if (match := re.fullmatch(r"([0-9]{1,9}) *[,;:\t]\s*([^\d\s].*)", line))]
    if len(numbered) == len(lines):
        for index, match in enumerate(numbered):
            require(
                int(match[1]) == index,
                f"{path}, line {index + 1} has the number {match[1]}. List the classes in order, counting from 0.",
            )
        lines = [match[2] for match in numbered]
    return tuple(line[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(line) else line for line in lines)


def composed(name: str) -> str:
    """macOS writes an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """A name without its case, spaces, underscores, and hyphens between letters."""
    return re.sub(r"[\s_]|(?<=[^\W\d])-(?=[^\W\d])", "", composed(name).casefold())


def _synonyms(name: str) -> frozenset[str]:
    """The parts of an ImageNet name such as "tench, Tinca tinca", which may begin with its WordNet id."""
    return frozenset(filter(None, map(folded, re.split(r",|(?<=^n\d{8})\s", name))))


def match_names(labels: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each label, the classes that it names: exactly, or else folded, or else by synonym."""
    exact, loose, by_synonym = (defaultdict[str, list[int]](list) for _ in range(3))
    synonyms = [_synonyms(name) for name in names]
    for index, name in enumerate(names):
        exact[composed(name)].append(index)
        loose[folded(name)].append(index)
        for synonym in synonyms[index]:
            by_synonym[synonym].append(index)

    def match(label: str) -> list[int]:
        own = _synonyms(label)
        sharing = sorted({index for synonym in own for index in by_synonym[synonym]})
        # One list must contain the other: "apple, red" is not "apple, green".
        related = [index for index in sharing if own <= synonyms[index] or synonyms[index] <= own]
        return exact[composed(label)] or loose[folded(label)] or related

    matches = [match(label) for label in labels]
    if len(names) == 1000 and not any(matches) and any(re.fullmatch(r"n\d{8}", label) for label in labels):
        ids = _wordnet_ids(synonyms)
        return [[ids[label]] if label in ids else [] for label in labels]
    return matches


def _wordnet_ids(synonyms: list[frozenset[str]]) -> dict[str, int]:
    """The class of each WordNet id, if these are ImageNet's names in the usual order. Lists vary in a few names."""
    imagenet = import_extra("timm.data", "timm").ImageNetInfo()
    agreeing = sum(
        bool(own & _synonyms(usual)) for own, usual in zip(synonyms, imagenet.label_descriptions(), strict=True)
    )
    return {wordnet_id: index for index, wordnet_id in enumerate(imagenet.label_names())} if agreeing >= 990 else {}
