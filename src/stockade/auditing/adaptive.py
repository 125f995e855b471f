"""The default audit: cheap where the model allows it, and escalating where the evidence calls for more."""

import itertools
from dataclasses import dataclass, replace

from torch import Tensor

from stockade.attacks import losses, unmasking
from stockade.attacks.addons import averaged
from stockade.attacks.ascent import Found
from stockade.attacks.square import Square
from stockade.auditing import schedule
from stockade.auditing.blind import polish, search_blind
from stockade.auditing.climbs import Climb
from stockade.auditing.race import NEAR, SAFETY, Race
from stockade.auditing.search import Case
from stockade.auditing.self_checks import best_guide, square_rivals_gradients
from stockade.auditing.siege import Siege
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import indices

# Both are shares of the race's scale, which is what the budget typically buys.
_RUGGED = 0.1  # late gains this large mean that short searches do not converge
_HAIR = 0.005  # a pair this near the boundary gets every kind of restart, even on a smooth loss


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
        if case.subject.guards:
            Siege(case, self.patience, self.draws, self.queries).run(self.search)
            return
        signs = case.log.signs
        truth, tuned = (averaged(model, self.draws) for model in (case.subject.original, case.subject.tuned))
        _untargeted(case, schedule.OPENING, truth, tuned)
        if not len(case.standing):
            return
        guide = best_guide(case, truth, tuned)
        signs.checked = True
        signs.repairs.update([guide.repair] if guide.repair else [])
        if guide.model is not tuned:
            _untargeted(case, schedule.OPENING, truth, guide.model)
        if not len(case.standing):
            return

        for surrogate in case.subject.surrogates:
            self._follow(case, truth, replace(truth, forward=surrogate))
            if not len(case.standing):
                return

        race = _race(case, truth, guide.model)
        late_gains = race.gains(2)
        rugged = len(late_gains) > 0 and float(late_gains.quantile(0.9)) > _RUGGED * race.scale
        doubtful = rugged or guide.repair is not None or not guide.faithful or bool(case.subject.surrogates)
        signs.rugged |= rugged
        signs.stuck += len(race.stuck)
        self._restart(race, thorough=doubtful)
        if not len(case.standing):
            return

        masked = not guide.faithful or square_rivals_gradients(case, tuned)
        signs.masked += len(case.standing) * masked
        sources = list(case.transfer_sources)
        if masked and not sources and case.imitate is not None:
            sources = [case.imitate(case.problem.clean, case.problem.labels)]
        for source in sources:
            signs.transferred = True
            _untargeted(case, schedule.TRANSFER, truth, unmasking.guided_by(tuned, source))
        if doubtful or masked:
            polish(case, tuned, race.scale, self.queries)
        blind = case.standing if masked else race.stuck[~case.found.solved[race.stuck]]
        search_blind(case, tuned, blind, Square(queries=self.queries, rescale=False))
        _note_survivors(case, truth, blind[~case.found.solved[blind]])

    def _follow(self, case: Case, truth: Classifier, surrogate: Classifier) -> None:
        """A surrogate's own margins lead the race too: the model's stay put until the hidden choice flips."""
        case.log.signs.repairs.add("surrogate")
        rows, before = case.standing, case.found[case.standing]
        _untargeted(case, schedule.OPENING, truth, surrogate)
        if len(case.standing):
            self._restart(_race(case, truth, surrogate), thorough=False)
        held = indices(~case.found.solved[rows])  # for these, what it found is on another scale
        case.found.point[rows[held]], case.found.loss[rows[held]] = before.point[held], before.loss[held]

    def _restart(self, race: Race, thorough: bool) -> None:
        """Restart the pairs nearest the boundary, for longer the second time round, until images stop breaking."""
        case, top, dry = race.case, len(race.ladder), 0
        kinds = schedule.RUGGED_RESTARTS if thorough else schedule.SMOOTH_RESTARTS
        for number in itertools.count():
            if thorough:
                nearest = race.gap.argsort(stable=True)[: case.handful]
                race.finish(nearest)
            gap, finished = race.gap, race.level == top
            gained = (race.best.loss - race.history[top])[finished].nan_to_num(0.0, 0.0, 0.0)
            wanted = gap <= max(SAFETY * max(gained.tolist(), default=0), NEAR * race.scale)
            if thorough:
                wanted[nearest] = True
            elif dry >= 2 * self.patience:
                wanted = gap <= _HAIR * race.scale
            pairs = indices(wanted & finished & gap.isfinite())
            laps = self.patience * (2 if thorough else 1)  # through all the kinds, without a success
            if dry >= laps * len(kinds) or not len(pairs):
                return
            standing, climb = len(case.standing), kinds[number % len(kinds)]
            length = schedule.pace(case.problem.threat) + (number >= len(kinds))
            race.climb(replace(climb, steps=climb.steps * length), pairs)
            race.settle()
            dry = dry + 1 if len(case.standing) == standing else 0


def _race(case: Case, truth: Classifier, guide: Classifier) -> Race:
    race = Race(case, truth, guide, schedule.ladder(case.problem.threat))
    race.scout(min(max(len(case.standing) // 10, 12), 48))
    race.settle()
    return race


def _untargeted(case: Case, climb: Climb, truth: Classifier, guide: Classifier) -> None:
    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        return climb.run(truth, guide, problem, losses.margin(problem), problem.clean)

    case.attempt(climb.name, case.standing, search)


def _note_survivors(case: Case, truth: Classifier, rows: Tensor) -> None:
    """Count the images that held although their gradients were of no use, and those whose scores never even moved."""
    if len(rows):
        problem = case.problem[rows]
        case.log.signs.held_blind += len(rows)
        case.log.signs.flat += int((case.found.loss[rows] <= problem.margin(truth(problem.clean))).sum())
