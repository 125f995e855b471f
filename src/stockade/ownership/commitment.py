"""Showing who marked first: a commitment to publish beforehand, and the rule for a dispute."""

import hashlib
import json
from typing import Any, Literal

from stockade.core import catalogue
from stockade.ownership.evidence import LEVEL, Evidence
from stockade.ownership.roles import Secret

FORMAT = 1


def record_of(secret: Secret) -> str:
    """Canonical JSON of all that is fixed before any suspect is seen."""
    tensors: dict[str, Any] = {
        name: [str(one.dtype), list(one.shape), hashlib.sha256(one.cpu().contiguous().numpy().tobytes()).hexdigest()]
        for name, one in secret.tensors.items()
    }
    options = catalogue.options_of(secret.method)
    record = {
        "format": FORMAT,
        "owner": secret.owner,
        "method": catalogue.id_of(secret.method),
        "own": catalogue.id_of(secret.method) not in catalogue.CATALOGUE,
        "options": {name: value for name, value in options.items() if isinstance(value, int | float | str | None)},
        "level": LEVEL,
        "shape": secret.shape,
        "classes": secret.classes,
        "layout": secret.layout,
        "tensors": tensors,
        "weights_sha256": secret.weights_sha256,
        "unmarked_sha256": secret.unmarked_sha256,
    }
    return json.dumps(record, sort_keys=True, separators=(",", ":"))


def commitment_to(secret: Secret) -> str:
    """HMAC-SHA256 of the record. It gives nothing away, and no other key or record can be found that matches it."""
    return secret.key.sign("commitment", (secret.record or record_of(secret)).encode()).hex()


def dispute(owners_on_rivals: Evidence, rivals_on_owners: Evidence) -> Literal["owner", "rival", "no evidence"]:
    """Each key is tried on the model that the other party committed to. Whoever came first is found in both."""
    owner, rival = (one.verdict == "copy" for one in (owners_on_rivals, rivals_on_owners))
    return "no evidence" if owner == rival else "owner" if owner else "rival"
