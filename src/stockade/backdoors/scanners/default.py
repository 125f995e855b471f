"""The default scan."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stockade.attacks import losses
from stockade.backdoors import finding
from stockade.backdoors.budgeted import LARGEST, Budgeted, Patch, Pattern
from stockade.backdoors.finding import Finding, Recovered, Scores
from stockade.backdoors.inversion import Inversion, arms_for
from stockade.backdoors.scanners.calibration import Evidence, decide
from stockade.backdoors.scanners.shortlist import shortlist
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.errors import require_positive
from stockade.core.progress import counter

_BLIND_SPOTS = (
    "triggers that mislead only one class, or that serve most classes at once",
    "triggers that work only when they are as strong as the changes that mislead any model",
)
_USUAL_MINUTES = 20  # where no limit is given
_LEADERS = 8  # arms of each search whose triggers are kept
_FEWEST_ROUNDS = 20  # however little time there is
_PROVING_ROUNDS, _PROVING_IMAGES = 30, 24
_PROVING_COST = 2000  # gradients, with the search that has no target


@dataclass(frozen=True, kw_only=True)
class AutoScan:
    """Finds the smallest patch and the faintest added pattern for each class, and weighs them together.

    A class is suspect if its triggers are far smaller than the others', unless its logit swings widely on clean
    images too. The bounds come from a zoo of clean models. One more search looks for a patch without a target.
    """

    rounds: int = 60

    def __post_init__(self) -> None:
        require_positive(self, "rounds")

    def scan(self, suspect: Suspect) -> Finding:
        images = 8 if suspect.classes <= 20 else 4
        targets = [target for target in suspect.targets if (suspect.labels != target).any()]
        searched = shortlist(suspect, targets, 2 * images * self.rounds, _affordable(suspect, targets, images))
        # References get the model's own rounds, or their statistics would not compare.
        rounds = suspect.shared.setdefault((self, "rounds"), self._rounds_in_time(suspect, searched, images))
        patch, pattern = Patch(images=images, rounds=rounds), Pattern(images=images, rounds=rounds)
        aims = [Aim(target) for target in searched]

        with counter("Searching for triggers", (2 * len(aims) + 1) * rounds) as tick:
            patches, patch_sizes, _ = _search(suspect, patch, aims, tick)
            patterns, pattern_sizes, growth = _search(suspect, pattern, aims, tick)
            aimless, (aimless_size,), _ = _search(suspect, replace(patch, images=8), [Aim(None)], tick)
        evidence = Evidence(patch_sizes, pattern_sizes, _swings(suspect)[searched].cpu(), growth, aimless_size.item())

        triggers = [
            _proved(search, aims[arm])
            for arm in evidence.leaders
            for search in evidence.ordered(arm, patches, patterns)
        ]
        if evidence.points_nowhere:
            triggers = [_proved(aimless, Aim(None))]
        lead, best = triggers[0].aim, max(triggers[:2], key=lambda one: one.hits)
        found = decide(evidence, suspect, len(targets), best, rounds == AutoScan.rounds)
        if rounds < self.rounds:
            suspect.notes.append(f"The search was cut from {self.rounds} rounds to {rounds}, to fit --minutes.")
        if rounds < AutoScan.rounds:
            found = found.not_clean(f"No class stands out, but a search needs {AutoScan.rounds} rounds to settle.")
        if min(patch_sizes.median(), pattern_sizes.median()) > LARGEST:
            found = found.not_clean("For most classes no trigger was found at any size. It may hide its gradients.")
        columns = {"Suspicion": evidence.suspicion, patch.measure: patch_sizes, pattern.measure: pattern_sizes}
        skipped = f"{len(targets) - len(searched):,} classes that looked unpromising at a glance, for lack of time"
        return replace(
            found,
            lead=lead,
            triggers=triggers,
            scores=[
                Scores(
                    name, dict(zip(searched, values.tolist(), strict=True)), "high" if name == "Suspicion" else "low"
                )
                for name, values in columns.items()
            ],
            not_searched=[skipped] * (len(searched) < len(targets)) + [*_BLIND_SPOTS, finding.NOT_FIXED],
            details=evidence.to_json(),
        )

    def _rounds_in_time(self, suspect: Suspect, searched: list[int], images: int) -> int:
        if not math.isfinite(suspect.fast.deadline.at):
            return self.rounds
        rounds = int(_affordable(suspect, searched, images) / (2 * images * len(searched)))
        return min(max(rounds, _FEWEST_ROUNDS), self.rounds)


def _search(
    suspect: Suspect, style: Budgeted, aims: list[Aim], tick: Callable[[int], object]
) -> tuple[Inversion, Tensor, Tensor]:
    """The arms with the smallest triggers; then each arm's size, and its growth if it is a pattern."""
    best, sizes, growth = None, [], [torch.zeros(0)]
    for block in Inversion.blocks(suspect, style, arms_for(aims, suspect.device)):
        sizes.append(block.run(style.rounds, tick).sizes.cpu())
        if isinstance(style, Pattern):
            growth.append(_growth(block).cpu())
        best = (block if best is None else best + block).smallest(_LEADERS)
    assert best is not None
    return best, torch.cat(sizes), torch.cat(growth)


def _affordable(suspect: Suspect, targets: list[int], images: int) -> float:
    """How many gradients there is time for."""
    pixels = suspect.pixels[torch.arange(min(len(targets) * images, 32), device=suspect.device) % len(suspect.pixels)]
    timings = []
    for _ in range(2):
        start = time.perf_counter()
        suspect.fast.slope(pixels, lambda logits, _: logits[:, 0]).gradient.sum().item()
        timings.append(time.perf_counter() - start)
    left = suspect.fast.deadline.at - time.monotonic()
    seconds = 0.7 * (left if math.isfinite(left) else 60 * _USUAL_MINUTES)  # the steps themselves take time too
    return seconds * len(pixels) / min(timings) - _PROVING_COST


def _swings(suspect: Suspect) -> Tensor:
    """How far each class trails the answer on clean images of other classes, on average."""
    logits = suspect.fast(suspect.pixels[:600])
    behind = logits.amax(1, keepdim=True) - logits
    return (behind.nansum(0) / (behind > 0).sum(0).clamp_min(1)).clamp_min(1e-12)


def _growth(search: Inversion) -> Tensor:
    """The margin that a doubled pattern gains, over what the pattern gains. Natural weaknesses level off sooner."""
    suspect, state = search.suspect, search.state
    count = min(8 * search.style.images, max(2**21 // suspect.pixels[0].numel(), 8))
    positions, growth = suspect.draw(state["target"], state["source"], count), []
    for rows, offset, target in zip(positions, state["offset"], state["target"], strict=True):
        pixels = suspect.pixels[rows]
        stamped = torch.cat([Trigger(offset=scale * offset)(pixels) for scale in (0, 1, 2)])
        plain, once, twice = losses.lead(suspect.fast(stamped), target.expand(len(stamped))).view(3, -1).nanmean(1)
        growth.append(((twice - plain) / (once - plain).clamp_min(1e-3)).clamp(1, 4))
    return torch.stack(growth)


def _proved(search: Inversion, aim: Aim) -> Recovered:
    """Only the leading arm goes on, to a trigger that nearly always works. It is then tried on held-out images."""
    assert isinstance(search.style, Budgeted)
    suspect, style = search.suspect, replace(search.style, images=_PROVING_IMAGES, goal=0.97)
    if aim in search.aims:
        arm = replace(search[[search.aims.index(aim)]], style=style)
        arm.state["budget"] = (1.3 * arm.state["budget"]).clamp(max=LARGEST)
    else:
        (arm,) = Inversion.blocks(suspect, style, arms_for([aim], suspect.device))
        replace(arm, style=search.style).run(style.rounds)
    return Recovered.of(suspect, style.kind, arm.run(_PROVING_ROUNDS).triggers[0], aim)
