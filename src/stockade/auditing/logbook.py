"""The record of what a search tried and what it noticed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from stockade.core.classifier import Passes
from stockade.core.ranks import Ranks


@dataclass
class Effort:
    runs: int = 0  # one image aimed at one class is one run
    broken: int = 0
    forward_passes: int = 0
    backward_passes: int = 0


@dataclass
class Signs:
    """What the self-checks noticed. Numbers are counts of images."""

    checked: bool = False  # whether any image outlasted the first steps, so that there was something to check on
    repairs: set[str] = field(default_factory=set)  # those of masked gradients that were used
    rugged: bool = False
    transferred: bool = False
    stuck: int = 0  # no gradient step helped
    masked: int = 0  # given a full gradient-free search, since gradients could not be trusted
    held_blind: int = 0  # stuck or masked, and never broken
    flat: int = 0  # those of them whose scores no search moved at all
    blind_wins: int = 0  # broken by AutoAttack's last, gradient-free stage
    broken_ignoring_guards: int = 0  # by an attack on the bare model
    outlasted_guards: int = 0  # the guards held against every adaptive attack
    outlasted_blind: int = 0  # those of them where a guard gave no gradient


@dataclass
class Logbook:
    passes: Passes
    announce: Callable[[str], None] = lambda stage: None
    stages: dict[str, Effort] = field(default_factory=dict)
    signs: Signs = field(default_factory=Signs)

    @contextmanager
    def stage(self, name: str, runs: int) -> Iterator[Effort]:
        """Charge the passes made inside to the named stage. The caller adds the images that it broke."""
        self.announce(name)
        effort, before = self.stages.setdefault(name, Effort()), replace(self.passes)
        effort.runs += runs
        try:
            yield effort
        finally:
            effort.forward_passes += self.passes.forward - before.forward
            effort.backward_passes += self.passes.backward - before.backward

    def merge(self, ranks: Ranks) -> None:
        """Add what the other ranks did and noticed."""
        own = replace(self.passes, flat=int(self.passes.flat)), self.signs, self.stages
        for rank, (passes, signs, stages) in enumerate(ranks.gather(own)):
            if rank != ranks.rank:
                _add(self.passes, passes)
                _add(self.signs, signs)
                for name, effort in stages.items():
                    _add(self.stages.setdefault(name, Effort()), effort)


def _add(total: Passes | Signs | Effort, part: Passes | Signs | Effort) -> None:
    for name, value in vars(part).items():
        mine = getattr(total, name)
        setattr(total, name, mine | value if isinstance(value, bool | set) else mine + value)
