"""The default audit: cheap where the model allows it, and escalating where the evidence calls for more."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stockade.attacks import losses, unmasking
from stockade.attacks.addons import averaged
from stockade.attacks.ascent import Found
from stockade.attacks.square import Square
from stockade.auditing.climbs import Climb
from stockade.auditing.race import SAFETY, Race
from stockade.auditing.search import Case, score
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.outputs import Forward
from stockade.core.problem import indices
from stockade.core.progress import OutOfTime

_OPENING = Climb(name="Gradient steps towards the nearest wrong class", steps=3, start="clean", size=1.5)
_LADDER = (
    Climb(name="A gradient step towards each wrong class", steps=1, start="clean"),
    Climb(name="Steps along smoothed gradients", steps=6, start="best", softness=0.2),
    Climb(name="Steps along heavily smoothed gradients", steps=10, start="random", softness=1),
    Climb(name="Fine steps in full precision", steps=16, start="best", size=0.7, momentum=0.3, exact=True),
)
# On a nearly linear model the best L1 point is a corner of the ball, which small steps only creep towards.
_LEAP = Climb(name="Leaps to a corner of the budget", steps=3, start="best", size=1000, exact=True)
_RESTART = Climb(name="Restarts and longer runs", steps=40, start="random", exact=True)
# A smooth loss needs true gradients followed to the very top. A rugged one needs many views and many starts.
_SMOOTH_RESTARTS = (
    replace(_RESTART, size=1.3, momentum=0.4),
    replace(_RESTART, size=0.7, softness=0.3, steps=20),
    replace(_RESTART, size=1, steps=60),
    replace(_RESTART, size=0.3, start="best"),
)
_RUGGED_RESTARTS = (
    replace(_RESTART, size=0.7, softness=0.3),
    replace(_RESTART, size=1.3, momentum=0.4),
    replace(_RESTART, size=0.3, softness=0.1, start="best"),
    replace(_RESTART, size=1, softness=1),
)
_TRANSFER = Climb(name="Transfer from another model", steps=20, start="clean", momentum=0.8)
_SQUARE = "Gradient-free search (Square)"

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
        _untargeted(case, _OPENING, truth, tuned)
        if not len(case.standing):
            return
        guide, unmasked = _best_guide(case, truth, tuned)
        if guide is not tuned:
            _untargeted(case, _OPENING, truth, guide)
        if not len(case.standing):
            return

        race = Race(case, truth, guide, _ladder(case))
        race.scout(min(max(len(case.standing) // 10, 12), 48))
        race.settle()
        late_gains = race.gains(2)
        rugged = len(late_gains) > 0 and float(late_gains.quantile(0.9)) > _RUGGED * race.scale
        case.log.signs["rugged"] += len(case.standing) * rugged
        self._restart(race, thorough=rugged or unmasked)

        masked = _square_rivals_gradients(case, tuned)
        case.log.signs["masked"] += len(case.standing) * masked
        case.log.signs["stuck"] += len(race.stuck)
        sources = list(case.transfer_sources)
        if masked and not sources and case.imitate is not None and len(case.standing):
            sources = [case.imitate(case.problem.clean, case.problem.labels)]
        for source in sources:
            case.log.signs["transfer"] += len(case.standing)
            _untargeted(case, _TRANSFER, truth, _guided_by(tuned, source))
        if rugged or unmasked or masked:
            self._polish_without_gradients(case, tuned, race.scale)
        blind = case.standing if masked else race.stuck[~case.found.solved[race.stuck]]
        _square(case, tuned, blind, Square(queries=self.queries, rescale=False))

    def _restart(self, race: Race, thorough: bool) -> None:
        """Restart the pairs nearest the boundary, for longer each time round, until images stop breaking."""
        kinds, top, dry = _RUGGED_RESTARTS if thorough else _SMOOTH_RESTARTS, len(race.ladder), 0
        for number in itertools.count():
            if thorough:
                nearest = race.gap.argsort(stable=True)[:32]
                race.finish(nearest)
            gap, finished = race.gap, race.level == top
            gained = (race.best.loss - race.history[top])[finished].nan_to_num(0.0, 0.0, 0.0)
            wanted = gap <= max(SAFETY * max(gained.tolist(), default=0), 0.02 * race.scale)
            if thorough:
                wanted[nearest] = True
            elif dry >= 2 * self.patience:  # only pairs within a hair of the boundary are worth more tries
                wanted = gap <= 0.005 * race.scale
            pairs = indices(wanted & finished & gap.isfinite())
            if dry >= self.patience * (8 if thorough else 4) or not len(pairs):
                return
            standing = len(race.case.standing)
            lap, kind = divmod(number, len(kinds))
            race.climb(replace(kinds[kind], steps=kinds[kind].steps * (_pace(race.case) + min(lap, 1))), pairs)
            race.settle()
            dry = dry + 1 if len(race.case.standing) == standing else 0

    def _polish_without_gradients(self, case: Case, model: Classifier, scale: float) -> None:
        """Square from the best points so far, with four times the queries for as long as it gains."""
        for queries in (self.queries // 20, self.queries // 5, self.queries * 3 // 4):
            square, before = Square(queries=max(queries, 1), p_init=0.3), len(case.standing)
            waiting, gain = case.standing, 0.0
            # Outwards from the boundary, for as long as some image has gained what the next one needs.
            while len(waiting):
                gap = -case.found.loss[waiting]
                wanted = gap <= gain
                if len(waiting) == before:
                    wanted[gap.argsort(stable=True)[:24]] = True
                if not wanted.any():
                    break
                reached = _square(case, model, waiting[wanted], square, warm=True)
                waiting, gain = waiting[~wanted], max(gain, float((reached + gap[wanted]).max()))
            if gain <= 0.02 * scale and len(case.standing) == before:
                return


def _pace(case: Case) -> int:
    return 2 if case.problem.threat.norm == "l1" else 1  # sparse solutions settle slowly


def _ladder(case: Case) -> tuple[Climb, ...]:
    ladder = tuple(replace(climb, steps=_pace(case) * climb.steps) for climb in _LADDER)
    return (*ladder, _LEAP) if case.problem.threat.norm == "l1" else ladder


def _untargeted(case: Case, climb: Climb, truth: Classifier, guide: Classifier) -> None:
    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        return climb.run(truth, guide, problem, losses.margin(problem), problem.clean)

    case.attempt(climb.name, case.standing, search)


def _sample(case: Case) -> Tensor:
    """A few unbroken images for a self-check."""
    standing = case.standing
    return standing[:: max(1, len(standing) // min(max(len(standing) // 16, 8), 24))]


def _best_guide(case: Case, truth: Classifier, tuned: Classifier) -> tuple[Classifier, bool]:
    """The source of gradients that gains most on a sample, and whether it is a repair of masked ones."""
    problem = case.problem[_sample(case)]
    exact = replace(tuned, rough_forward=None)
    views = {"plain": tuned, "imprecise": exact} if tuned.rough_forward else {"plain": tuned}
    views |= {"rounding": unmasking.straight_through(exact), "preprocessing": unmasking.bridged(exact)}
    gains = {}
    with case.log.stage("Self-check: other sources of gradients", len(problem) * len(views)):
        start = problem.margin(truth(problem.clean))
        for name, view in views.items():
            try:
                found = replace(_OPENING, steps=2).run(truth, view, problem, losses.margin(problem), problem.clean)
            except OutOfTime:
                raise
            except Exception:  # a model that cannot be differentiated may not take a repair either
                if name == "plain":
                    raise
                continue
            gains[name] = float((problem.margin(truth(found.point)) - start).nan_to_num(0.0).clamp_min(0).mean())
    chosen = "plain"
    for name, gain in gains.items():
        if gain > 1.1 * gains[chosen]:
            chosen = name
    case.log.signs.update({"checked": len(problem), chosen: len(case.standing)})
    return views[chosen], chosen in ("rounding", "preprocessing")


def _square_rivals_gradients(case: Case, model: Classifier) -> bool:
    """Whether a few dozen blind queries gain about as much as all the gradients did, on a quarter of a sample."""
    if not len(case.standing):
        return False
    rows = _sample(case)
    problem, reached = case.problem[rows], case.found.loss[rows]
    start = problem.margin(model(problem.clean))
    blind = _square(case, model, rows, Square(queries=16, rescale=False), stage="Self-check: gradient-free search")
    return bool((blind - start >= 0.9 * (reached - start)).float().mean() >= 0.25)


def _square(
    case: Case, model: Classifier, rows: Tensor, square: Square, warm: bool = False, stage: str = _SQUARE
) -> Tensor:
    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        points, _ = square.search(model, problem, case.found.point[rows] if warm else None)
        return score(averaged(case.subject.original, 4 * model.draws), problem, points)

    return case.attempt(stage, rows, search)


def _guided_by(model: Classifier, source: Forward) -> Classifier:
    """The model's own logits, with the gradients of another model."""

    def forward(pixels: Tensor) -> Tensor:
        with torch.no_grad():
            logits = model.forward(pixels.clone())
        return unmasking.with_gradient_of(logits, source(pixels))

    return replace(model, forward=forward, rough_forward=None)
