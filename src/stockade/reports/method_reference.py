"""The catalogue as a page of Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

OPENING = """\
# Methods

Name a method as `id` or `id:option=value,...`, as in `--method pgd:steps=40,loss=margin`. In Python, `method=` takes
the same text, and `--with` is `addons=`. A default of `none` leaves the option off, or the choice to the method.
`stockade methods --json` has each whole description, with its paper. `make docs` writes this page from the
catalogue."""


def reference(entries: Sequence[Mapping[str, Any]], given_as: Mapping[str, str]) -> str:
    """One table for each role that has entries, under the commands that take it."""
    parts = [OPENING]
    for role, commands in given_as.items():
        if rows := [_row(entry) for entry in entries if entry["role"] == role]:
            usage = " or ".join(f"`stockade {one}`" for one in commands.split(", ")) if commands else "In Python only"
            parts += [
                f"## {role}",
                f"{usage}.",
                "\n".join(["| Id | Summary | Options |", "| --- | --- | --- |", *rows]),
            ]
    return "\n\n".join(parts)


def _row(entry: Mapping[str, Any]) -> str:
    options = ", ".join(f"`{name}={_written(value)}`" for name, value in entry["options"].items())
    summary = entry["summary"].replace("|", r"\|")
    return f"| `{entry['id']}` | {summary} | {options} |"


def _written(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool | None) else str(value)
