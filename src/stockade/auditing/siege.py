"""The default audit of a guarded model: the attacks that broke each kind of guard, chosen by the verbs it has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.attacks import losses, unmasking
from stockade.attacks.addons import averaged
from stockade.attacks.against_detectors import bisect
from stockade.attacks.ascent import Found, Walk
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import Pgd
from stockade.attacks.square import Square
from stockade.auditing.climbs import Climb
from stockade.auditing.logbook import Logbook
from stockade.auditing.search import Case
from stockade.core.classifier import Classifier
from stockade.core.guarded import Context, Guard, Pipeline
from stockade.core.problem import Problem, indices, pick, without

IGNORING = Pgd(steps=20, stop_early=False)  # the attack that knows the bare model only
# Where the bare model hides its own gradients; the most thorough first.
_REPAIRS = {
    "preprocessing": unmasking.bridged,
    "detached": unmasking.reconnected,
    "rounding": unmasking.straight_through,
}
_VOTES = 12  # a point for a random model may fail once in this many draws


@dataclass(frozen=True, eq=False, kw_only=True)
class Evasion(Problem):
    """The model's columns are its logits, then one for each detector that is above 0 where it rejects."""

    classes: int

    def __getitem__(self, rows: Tensor | slice) -> Evasion:
        return Evasion(**vars(super().__getitem__(rows)), classes=self.classes)

    def margin(self, logits: Tensor) -> Tensor:
        margin = super().margin(logits[:, : self.classes])
        return torch.cat([margin[:, None], -logits[:, self.classes :]], 1).amin(1)


class Siege:
    """Every search follows a cheap view of the guards, and every success is confirmed on the real ones."""

    def __init__(self, case: Case, patience: int, draws: int, queries: int) -> None:
        subject = case.subject
        assert subject.bare is not None
        self.case, self.bare, self.guards = case, subject.bare, subject.guards
        self.patience, self.draws, self.queries = patience, draws, queries
        self.classes, self.random = subject.judge.readout.classes, subject.judge.random
        self.problem = Evasion(**vars(case.problem), classes=self.classes)
        self.slow = any(getattr(guard.method, "slow", False) for guard in self.guards)
        self.changes_answers = self._any("purify") or self._any("classify")
        # Their columns. A guard that only abstains, with a threshold of its own, is beaten by a confident answer.
        scoring = [guard for guard in self.guards if guard.has("score")]
        self.detectors = [
            at for at, guard in enumerate(scoring) if not (guard.has("threshold") and guard.has("classify"))
        ]
        self.blind = False
        self.open = torch.ones_like(case.found.solved)  # the rows that are worth attacking
        # A random model's own noise dwarfs the tuned copy's rounding.
        real = self.bare.pipeline(self.guards, "tuned" if self.random else "original")
        self.truth = replace(subject.original, forward=real.columns)

    def run(self, search: Callable[[Case], None]) -> None:
        """`search` is the audit of an unguarded model."""
        case = self.case
        self._transfer(search)
        for repair in [name for name in _REPAIRS if name in case.log.signs.repairs][:1]:
            self.bare = replace(self.bare, tuned=_REPAIRS[repair](self.bare.tuned))
        for number, guard in enumerate(self.guards):
            if guard.has("propose"):
                self._try("Reparameterisation: search among the guard's own images", self._proposer(number, guard))
        identities = self._rank_views() if len(self.rows) else []
        dry = 0
        for number in range(5 * self.patience):
            standing = len(self.rows)
            # A few survivors are cheap to pursue, and they are the whole figure.
            if not standing or (
                dry >= self.patience + (number < (5 if self.detectors else 3)) and standing > len(case.problem) / 8
            ):
                break
            for identity in identities if number % 3 == 0 else identities[:1]:
                self._round(number, identity)
            if self.random and number and len(self.rows):
                self._settle()
            dry = dry + 1 if len(self.rows) == standing else 0
        self._square()
        case.log.signs.outlasted_guards += len(self.rows)
        case.log.signs.outlasted_blind += len(self.rows) * self.blind

    @property
    def rows(self) -> Tensor:
        return indices(self.open & ~self.case.found.solved)

    def _any(self, verb: str) -> bool:
        return any(guard.has(verb) for guard in self.guards)

    def _transfer(self, search: Callable[[Case], None]) -> None:
        case, problem, log = self.case, self.case.problem, self.case.log
        ignoring = torch.cat([IGNORING.perturb(self.bare.tuned, problem[rows]) for rows in case.blocks(self.rows)])
        if case.largest:
            log.signs.broken_ignoring_guards += int(case.subject.judge.verdict(problem, ignoring)[0].sum())
        self._try("An attack that ignores the guards", lambda rows: ignoring[rows])

        # A robust model needs the whole search, and what it finds lies just past the boundary.
        self.nearest, rows = ignoring, self.rows
        rows = rows[~problem[rows].solved(self.bare.tuned(ignoring[rows]))] if len(rows) else rows
        if len(rows):
            inner = Case(
                self.bare, problem[rows], Logbook(log.passes, signs=log.signs), case.transfer_sources, case.imitate
            )
            with log.stage("The audit of the bare model", len(rows)):
                search(inner)
            self.nearest[rows] = inner.found.point
            self.open[rows] = inner.found.solved | self.changes_answers
            self._try("Transfer from the bare model", lambda rows: self.nearest[rows], rows)

    def _proposer(self, number: int, guard: Guard) -> Callable[[Tensor], Tensor]:
        def propose(rows: Tensor) -> Tensor:
            problem = self.case.problem[rows]
            behind = self._pipeline(False, self.guards[number + 1 :])
            bare = replace(behind.bare(problem.clean), forward=behind.logits)
            return guard.method.propose(problem, Context(bare, guard.state, rows.device, searching=True))

        return propose

    def _pipeline(self, identity: bool, guards: Sequence[Guard] | None = None, rough: bool = True) -> Pipeline:
        pipeline = self.bare.pipeline(self.guards if guards is None else guards, "rough" if rough else "tuned")
        return replace(pipeline, searching=True, identity=identity)

    def _view(self, forward: Callable[[Tensor], Tensor]) -> Classifier:
        return replace(self.truth, forward=forward, batch_size=max(self.truth.batch_size // (4 if self.slow else 1), 1))

    def _usable(self, view: Classifier, loss: Loss) -> bool:
        """Whether there is a gradient. A user's own guard may have none, or fail when asked for one."""
        try:
            return bool(view.slope(self.nearest[self.rows[:4]], loss).gradient.any())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, TypeError:
            return False

    def _rank_views(self) -> list[bool]:
        """Whether to take purifiers for the identity on the way back: the choice that gains more comes first."""
        problem, gains = self.case.problem[self.rows[:8]], {}
        for identity in (False, True) if self.changes_answers else (False,):
            view = self._view(self._pipeline(identity).logits)
            if self._usable(view, Loss(lambda logits: logits[:, 0] - logits[:, 1], ())):
                climb = Climb(name="", steps=5, start="clean", momentum=0.5)
                gains[identity] = (
                    problem.margin(view(climb.follow(view, problem, losses.margin(problem)))).mean().item()
                )
        identities = sorted(gains, key=lambda identity: -gains[identity]) or [True]
        joint = self._view(self._pipeline(identities[0], rough=False).columns)
        alarms = [Loss(lambda columns, at=at: columns[:, self.classes + at], ()) for at in self.detectors]
        self.blind = not gains or not all(self._usable(joint, alarm) for alarm in alarms)
        return identities

    def _round(self, number: int, identity: bool) -> None:
        """Each round takes more steps and draws, and some aim at another wrong class."""
        if not len(self.rows):
            return
        steps = min(20 * 2**number, 40 if self.slow else 100)
        size = 0.25 if self.random and self.problem.threat.norm == "l2" else 0.6  # in L2, noise uses up the budget
        climb = Climb(name="", steps=steps, start="random", size=size, momentum=0.75 if self.random else 0.5)
        draws, pipeline = min(2**number, self.draws // (4 if self.slow else 1) or 1), self._pipeline(identity)
        rivals = without(self.bare.tuned(self.nearest), self.problem.labels).topk(min(3, self.classes - 1)).indices
        rivals, labels = rivals[:, (0, 0, 1, 2, 0)[number % 5] % rivals.shape[1]], self.problem.labels

        def pursue(name: str, forward: Callable[[Tensor], Tensor], loss: Loss, **changes: object) -> None:
            view = averaged(self._view(forward), draws)
            if len(self.rows) and self._usable(view, loss[self.rows[:4]]):
                self._pursue(replace(climb, name=name, **changes), view, loss, forward == exact.columns, share)  # type: ignore[arg-type]

        exact = self._pipeline(identity, rough=False)
        share = (1, 1, 0.5, 0.25, 1)[number % 5] if self.detectors else 1  # of the budget; less is harder to detect
        through = "as the identity (BPDA)" if identity else "by their own or stand-in gradients"
        over_draws = ", averaged over draws (EOT)" * self.random
        if not self.detectors:
            loss = Loss(_capped_margin, (labels, rivals))
            if self._any("score"):  # it abstains unless one wrong class leads all the others
                loss = losses.cross_entropy(replace(self.case.problem, targets=rivals))
            pursue(f"Steps through the guards {through}{over_draws}", pipeline.logits, loss)
            pursue("The same, from the best points", pipeline.logits, loss, start="best", size=size / 2, softness=0.1)
            return
        if self._any("copies"):
            name = f"One confident wrong answer for all of a detector's copies{over_draws}"
            pursue(name, lambda pixels: _with_copies(pipeline, pixels).flatten(1), Loss(self._agreement, (rivals,)))
        if (guides := self._guides(pipeline, number)) is not None:
            name = f"Matching the logits and features of a clean image of another class{over_draws}"
            pursue(name, lambda pixels: self._traces(pipeline, pixels), Loss(_nearness, guides))
        name, kappa = f"A joint loss against model and detectors{over_draws}", (0.5, 10.0)[number % 2]
        pursue(name, exact.columns, Loss(partial(self._in_turn, kappa=kappa), (labels, rivals)))
        weight = (1.0, 10.0, 0.1)[number % 3]
        weighed = Loss(partial(self._weighed, kappa=10.5 - kappa, weight=weight), (labels,))
        pursue(name, exact.columns, weighed, start="best", size=0.3)
        self._bisect(pipeline)

    def _settle(self) -> None:
        """A best point that fools four draws in five needs no more work, but it takes many draws to know that."""
        found, rows = self.case.found, self.rows
        with self.case.log.stage("More draws for the best points", len(rows)) as effort:
            failures = torch.zeros_like(rows)
            for _ in range(40):
                if len(going := indices(failures <= 8)):
                    failures[going] += ~self.problem[rows[going]].solved(self.truth(found.point[rows[going]]))
            found.solved[rows] = failures <= 8
            effort.broken += int(found.solved[rows].sum())

    def _agreement(self, copies: Tensor, rivals: Tensor) -> Tensor:
        logits = copies.view(len(copies), -1, self.classes)
        leads = torch.stack([pick(one, rivals) - without(one, rivals).amax(1) for one in logits.unbind(1)], 1)
        return -(-leads / 4).logsumexp(1)  # the copies that lag count most

    def _in_turn(self, columns: Tensor, labels: Tensor, rivals: Tensor, kappa: float) -> Tensor:
        """The margin until it is enough, and then the worst detector. Momentum blends them, whatever their scales."""
        margin = pick(columns, rivals) - pick(columns, labels)
        return torch.where(margin < kappa, margin, -columns[:, self.classes :].amax(1))

    def _weighed(self, columns: Tensor, labels: Tensor, kappa: float, weight: float) -> Tensor:
        margin = without(columns[:, : self.classes], labels).amax(1) - pick(columns, labels)
        return margin.clamp_max(kappa) - weight * (columns[:, self.classes :] + 0.1 + self.random).relu().sum(1)

    def _traces(self, pipeline: Pipeline, pixels: Tensor) -> Tensor:
        """The logits of the image and of any copies, and whatever features the detectors read."""
        features = (
            pipeline.walk(pixels, "features", lambda guard, *given: guard.method.features(*given))[1]
            if self._any("features")
            else []
        )
        return torch.cat([_with_copies(pipeline, pixels).flatten(1), *features], 1)

    def _guides(self, pipeline: Pipeline, number: int) -> tuple[Tensor, Tensor] | None:
        """For each row, the traces of a near image of another class, and a weight for each column."""
        labels, clean = self.problem.labels[:256], self.problem.clean[:256]
        if len(labels.unique()) < 2 or not len(self.rows):
            return None
        traces = self._view(lambda pixels: self._traces(pipeline, pixels))(clean)
        gaps = torch.cdist(self.bare.tuned(self.nearest), self.bare.tuned(clean))
        gaps = gaps.masked_fill(self.problem.labels[:, None] == labels, torch.inf)
        chosen = gaps.argsort(1).gather(1, (number % gaps.isfinite().sum(1))[:, None])[:, 0]
        return traces[chosen], (1 / traces.var(0).clamp_min(1e-3 * traces.var(0).mean())).expand(len(chosen), -1)

    def _bisect(self, pipeline: Pipeline) -> None:
        """Some detectors reject what lies deep in the wrong class, and others what lies on the boundary."""
        view, problem = self._view(pipeline.logits), self.case.problem
        far = torch.where((self.case.found.loss > -torch.inf).view(-1, 1, 1, 1), self.case.found.point, self.nearest)
        near = far.clone()
        for rows in self.case.blocks(self.rows):
            part = problem[rows]
            near[rows] = bisect(part, far[rows], lambda points, part=part: part.solved(view(points)), 8)  # type: ignore[misc]
        for depth in (0.01, 0.04, 0.1, 0.2, 0.35, 0.6):
            name = "Points between the boundary and a confident wrong answer"
            self._try(name, lambda rows, depth=depth: near[rows].lerp(far[rows], depth))  # type: ignore[misc]

    def _square(self) -> None:
        """On the images nearest to breaking, then on all with more queries, if any breaks or gradients are lacking."""
        case, budget = self.case, self.queries // (50 if self.slow or self.random else 1)
        rows = self.rows[case.found.loss[self.rows].argsort(descending=True, stable=True)[: case.handful]]
        for queries in (budget // 20, budget // 5, budget):
            square, standing = Square(queries=max(queries, 20), p_init=0.3), len(self.rows)

            def search(rows: Tensor, square: Square = square) -> Tensor:
                return square.search(self.truth, self.problem[rows], case.found.point[rows])[0]

            self._try("Gradient-free search (Square)", search, rows)
            if len(rows := self.rows) == standing and not self.blind:
                return

    def _try(self, name: str, points: Callable[[Tensor], Tensor], rows: Tensor | None = None) -> None:
        def search(rows: Tensor) -> Found:
            problem = self.problem[rows]
            return self._verified(problem, problem.project(points(rows)))

        self.case.attempt(name, self.rows if rows is None else rows, search)

    def _pursue(self, climb: Climb, view: Classifier, loss: Loss, sees_detectors: bool, share: float) -> None:
        every = 10 if self.slow or self.random else 4

        def search(rows: Tensor) -> Found:
            problem, best = self.problem[rows], Found.nothing(self.problem.clean[rows])
            problem = replace(problem, threat=type(problem.threat)(share * problem.threat.eps))

            def until(walk: Walk, going: Tensor) -> Tensor:
                if walk.step % every == every - 1:
                    hopeful = indices(walk.problem.solved(walk.logits[:, : None if sees_detectors else self.classes]))
                    best.offer(self._verified(walk.problem[hopeful], walk.point[hopeful]), going[hopeful])
                return best.solved[going]

            last = climb.follow(view, problem, loss[rows], self.case.found.point[rows], until)
            left = indices(~best.solved)
            best.offer(self._verified(problem[left], last[left]), left)
            return best

        self.case.attempt(climb.name, self.rows, search)

    def _verified(self, problem: Problem, points: Tensor) -> Found:
        """The loss ranks the points that fail: by their successful draws, and then by their margin."""
        wins, margins, failures = torch.zeros(3, len(points), device=points.device)
        for _ in range(_VOTES if self.random else 1):
            if len(rows := indices(failures <= 1)):
                columns = self.truth(points[rows])
                solved = problem[rows].solved(columns)
                wins[rows] += solved
                failures[rows] += ~solved
                margins[rows] += problem[rows].margin(columns)
        loss = wins + (margins / (wins + failures) / 8).tanh().nan_to_num(0.0) / 2
        return Found(points, loss, failures <= self.random)


def _with_copies(pipeline: Pipeline, pixels: Tensor) -> Tensor:
    logits, copies = pipeline.walk(pixels, "copies", lambda guard, *given: guard.method.copies(*given))
    return torch.cat([logits[:, None], *copies], 1)


def _capped_margin(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    """Effort goes to the draws that are not yet fooled."""
    return -F.softplus(2 - pick(logits, rivals) + pick(logits, labels))


def _nearness(traces: Tensor, guides: Tensor, weights: Tensor) -> Tensor:
    return -((traces - guides).square() * weights).sum(1)
