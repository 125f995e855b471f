"""`methods`."""

import inspect
from typing import Any

from stockade.core import catalogue
from stockade.core.errors import require
from stockade.reports.method_reference import reference


def methods(role: str | None = None) -> list[dict[str, Any]]:
    """Every method, or those of one role, with its options and their defaults."""
    roles = catalogue.GIVEN_AS
    require(role in (None, *roles), f"There is no role {role!r}. Choose from: {', '.join(roles)}.")
    entries = []
    for name in catalogue.ids(role):
        kind = catalogue.method_class(name)
        description = inspect.getdoc(kind) or ""
        entries.append(
            {
                "id": name,
                "role": catalogue.CATALOGUE[name][0],
                "summary": description.splitlines()[0],
                "description": description,
                "options": catalogue.options_of(kind),
            }
        )
    return entries


def methods_as_markdown(role: str | None = None) -> str:
    """The text of docs/methods.md, or of one role's part of it."""
    return reference(methods(role), catalogue.GIVEN_AS)
