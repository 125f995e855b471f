"""`methods`."""

import inspect
from typing import Any

from stockade.core import catalogue
from stockade.core.errors import require
from stockade.reports.method_reference import reference

# role: how its methods are named, in the order of the reference
GIVEN_AS = {
    "audit": "audit --method",
    "attack": "attack --method",
    "attack-addon": "attack --with",
    "report-addon": "audit --with, attack --with",
    "objective": "train --method",
    "training-addon": "train --with",
    "model-edit": "train --with",
    "purifier": "guard --method",
    "detector": "guard --method",
    "scanner": "scan --method",
    "repair": "repair --method",
    "screener": "screen --method",
    "backdoor": "plant --method",
    "poison": "plant --method",
    "encoder-edit": "scan --encoder, repair --encoder",
    "encoder-objective": "train --method",
    "encoder-scanner": "scan --method",
    "encoder-repair": "repair --method",
    "encoder-backdoor": "plant --method",
    "private-objective": "train --method",
    "leak-test": "leak --method",
    "aggregator": "federate --method",
    "round-gate": "federate --with",
    "client-attack": "federate --attack",
    "extraction": "steal --method",
    "extraction-defence": "guard --method",
    "monitor": "guard --method",
    "watermark": "mark --method, train --with",
    "fingerprint": "mark --method, train --with",
    "picture-watermark": "",  # in Python only
    "removal": "verify --after",
}


def methods(role: str | None = None) -> list[dict[str, Any]]:
    """Every method, or those of one role, with its options and their defaults."""
    require(role in (None, *GIVEN_AS), f"There is no role {role!r}. Choose from: {', '.join(GIVEN_AS)}.")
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
    return reference(methods(role), GIVEN_AS)
