"""Testing a suspect against the wrong answers that dawn gave to each client."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from stockade.core.errors import require
from stockade.extraction.dawn import marks
from stockade.ownership.evidence import Evidence, keyed_binomial, matching, untested
from stockade.ownership.roles import Accused, Secret

Log = Mapping[str, tuple[Tensor, Tensor]]  # by client: its marked 8-bit queries, and the labels that it was given


def verify_answers(suspect: Accused, secret: Secret, log: Log) -> Evidence:
    """The evidence of the client whose wrong labels the suspect repeats most surely."""
    if not log:
        return untested("share of labels matched", "The server has marked no queries yet.")
    found = {}
    for client, (images, labels) in log.items():
        require(
            images.shape[1:] == secret.shape
            and marks(secret.key, images, labels, secret.classes, secret.method.rate)[0].all(),
            "The evidence holds queries that this key would not have marked. Give the key of the served model.",
        )
        found[client] = matching(suspect.labels(images), labels)
    if secret.classes > 2:
        found = {name: keyed_binomial(one, 1 / (secret.classes - 1), len(log)) for name, one in found.items()}
    client = min(found, key=lambda name: (found[name].p_value or 0, -found[name].likeness))
    clients = {name: one.details | {"p_value": one.p_value} for name, one in found.items()}
    return replace(found[client], details=found[client].details | {"client": client, "clients": clients})
