"""The default audit: cheap where the model allows it, and escalating where the evidence calls for more."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stockade.attacks import losses, unmasking
from stockade.attacks.addons import averaged
from stockade.attacks.ascent import Found
from stockade.attacks.square import Square
from stockade.auditing.blind import polish, search_blind
from stockade.auditing.climbs import Climb
from stockade.auditing.race import SAFETY, Race
from stockade.auditing.schedule import OPENING, RUGGED_RESTARTS, SMOOTH_RESTARTS, TRANSFER, ladder, pace
from stockade.auditing.search import Case
from stockade.auditing.self_checks import best_guide, square_rivals_gradients
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.outputs import Forward
from stockade.core.problem import indices

_RUGGED = 0.1  # late gains above this share of the usual total mean that short searches do not converge


@dataclass(frozen=True, kw_only=True)
class Adaptive:
    """Gradient searches that spend their effort near the decision boundary, and check themselves.

    `patience` multiplies the number of fruitless restarts after which it stops. `draws` is the number of passes
    averaged for each gradient of a random model, and `queries` the gradient-free budget for an image whose
    gradients are of no use.
    """

    patience: int = 1
    draws: int = 8
    queries: int = 5000

    def __post_init__(self) -> None:
        require_positive(self, "patience", "draws", "queries")

    def search(self, case: Case) -> None:
        truth, tuned = (averaged(model, self.draws) for model in (case.subject.original, case.subject.tuned))
        _untargeted(case, OPENING, truth, tuned)
        if not len(case.standing):
            return
        guide, unmasked = best_guide(case, truth, tuned)
        if guide is not tuned:
            _untargeted(case, OPENING, truth, guide)
        if not len(case.standing):
            return

        race = Race(case, truth, guide, ladder(case.problem.threat))
        race.scout(min(max(len(case.standing) // 10, 12), 48))
        race.settle()
        late_gains = race.gains(2)
        rugged = len(late_gains) > 0 and float(late_gains.quantile(0.9)) > _RUGGED * race.scale
        case.log.signs["rugged"] += len(case.standing) * rugged
        self._restart(race, thorough=rugged or unmasked)

        masked = square_rivals_gradients(case, tuned)
        case.log.signs["masked"] += len(case.standing) * masked
        case.log.signs["stuck"] += len(race.stuck)
        sources = list(case.transfer_sources)
        if masked and not sources and case.imitate is not None and len(case.standing):
            sources = [case.imitate(case.problem.clean, case.problem.labels)]
        for source in sources:
            case.log.signs["transfer"] += len(case.standing)
            _untargeted(case, TRANSFER, truth, _guided_by(tuned, source))
        if rugged or unmasked or masked:
            polish(case, tuned, race.scale, self.queries)
        blind = case.standing if masked else race.stuck[~case.found.solved[race.stuck]]
        search_blind(case, tuned, blind, Square(queries=self.queries, rescale=False))

    def _restart(self, race: Race, thorough: bool) -> None:
        """Restart the pairs nearest the boundary, for longer each time round, until images stop breaking."""
        kinds, top, dry = RUGGED_RESTARTS if thorough else SMOOTH_RESTARTS, len(race.ladder), 0
        for number in itertools.count():
            if thorough:
                nearest = race.gap.argsort(stable=True)[: race.case.handful]
                race.finish(nearest)
            gap, finished = race.gap, race.level == top
            gained = (race.best.loss - race.history[top])[finished].nan_to_num(0.0, 0.0, 0.0)
            wanted = gap <= max(SAFETY * max(gained.tolist(), default=0), 0.02 * race.scale)
            if thorough:
                wanted[nearest] = True
            elif dry >= 2 * self.patience:  # only pairs within a hair of the boundary are worth more tries
                wanted = gap <= 0.005 * race.scale
            pairs = indices(wanted & finished & gap.isfinite())
            if dry >= self.patience * (10 if thorough else 4) or not len(pairs):
                return
            standing = len(race.case.standing)
            lap, kind = divmod(number, len(kinds))
            race.climb(
                replace(kinds[kind], steps=kinds[kind].steps * (pace(race.case.problem.threat) + min(lap, 1))), pairs
            )
            race.settle()
            dry = dry + 1 if len(race.case.standing) == standing else 0


def _untargeted(case: Case, climb: Climb, truth: Classifier, guide: Classifier) -> None:
    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        return climb.run(truth, guide, problem, losses.margin(problem), problem.clean)

    case.attempt(climb.name, case.standing, search)


def _guided_by(model: Classifier, source: Forward) -> Classifier:
    """The model's own logits, with the gradients of another model."""

    def forward(pixels: Tensor) -> Tensor:
        with torch.no_grad():
            logits = model.forward(pixels.clone())
        return unmasking.with_gradient_of(logits, source(pixels))

    return replace(model, forward=forward, rough_forward=None)
