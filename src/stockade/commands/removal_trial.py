"""`verify --after`: trying a removal, and judging each of its attempts."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from stockade.commands.holding_out import distinct, shuffled
from stockade.commands.owners import accused, divided, owner_of
from stockade.core import catalogue
from stockade.core.errors import require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.ownership.commitment import dispute
from stockade.ownership.evidence import Evidence
from stockade.ownership.roles import Accused, Removal, Secret, Thief
from stockade.reports.ownership import outcome, verdict_in_words
from stockade.reports.robustness import percent

AFFORDABLE = 0.05  # of accuracy. A removal that costs more is no success


def is_lost(evidence: Evidence) -> bool:
    """A rank can never say copy, so there the mark is lost once the suspect is among the independent models."""
    return evidence.verdict != "copy" if evidence.null == "keyed-binomial" else evidence.ordinary


@dataclass(frozen=True, eq=False)
class RemovalTrial:
    """A removal, with each of its attempts judged."""

    removal: Removal
    judged: Callable[[Accused], Evidence]
    suspect: Accused
    secret: Secret
    notes: list[str]

    def run(
        self, model: Model, images: Images, test_data: object, seed: int, device: torch.device
    ) -> tuple[Evidence, str, dict[str, Any]]:
        """The evidence after the attempt that is best for the thief, a sentence, and the report's other figures."""
        bare = model.unguarded() if isinstance(model, Guarded) else model
        holder, held_out, labelled = owner_of(bare, images, seed, device), images, False
        if images:
            order = shuffled(distinct(holder.images), seed)
            holder, held_out, labelled = divided(replace(holder, images=order), bare, test_data, share=5)
        parts = {part.name: getattr(holder, part.name) for part in fields(holder)}
        thief = Thief(**parts, method=self.secret.method, ask=self.suspect.ask)

        def accuracy(one: Model) -> float | None:
            return thief.accuracy(one, held_out) if held_out else None

        before, tried = accuracy(thief.model), list[tuple[Evidence, dict[str, Any]]]()
        for attempt in self.removal.remove(thief):
            changed = accused(attempt.model.eval(), device)
            found = self.judged(changed)
            row: dict[str, Any] = {"name": attempt.name, "accuracy": accuracy(attempt.model)} | outcome(found)
            if (rival := attempt.rival) is not None:
                on_copy, on_original = (rival.method.verify(one, rival) for one in (changed, self.suspect))
                row |= {"rival_on_copy": outcome(on_copy), "rival_on_original": outcome(on_original)}
                row["dispute"] = dispute(found, on_original)
            tried.append((found, row))
        name = catalogue.id_of(self.removal)
        require(tried, f"No attempt of {name} gave a model. Give it a lower rate=.")
        self.notes.extend(thief.notes + ["Without --data, what the removal costs is unknown."] * (not images))

        cheap = [one for one in tried if before is None or before - one[1]["accuracy"] <= AFFORDABLE + 1e-6]
        if cheap:
            found, row = min(cheap, key=lambda one: -1e300 if one[0].value is None else one[0].likeness)
        else:
            found, row = max(tried, key=lambda one: one[1]["accuracy"])
        measure = None if before is None else "accuracy" if labelled else "agreement"
        finding = f"After {name} ({row['name']}): {verdict_in_words(found)}"
        if before is not None:
            finding += f" Its {measure} went from {percent(before)} to {percent(row['accuracy'])}"
            finding += "." if cheap else ", so the removal costs more than 5 points."
        figures = {"accuracy": row["accuracy"], "accuracy_before": before, "measure": measure, "images": len(held_out)}
        figures["removed"] = None if before is None or found.null is None else bool(cheap) and is_lost(found)
        return found, finding, figures | {"attempts": [row for _, row in tried]}
