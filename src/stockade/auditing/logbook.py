"""The record of what a search tried and what it noticed."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from stockade.core.classifier import Passes


@dataclass
class Effort:
    runs: int = 0  # one image aimed at one class is one run
    broken: int = 0
    forward_passes: int = 0
    backward_passes: int = 0


@dataclass
class Logbook:
    passes: Passes
    announce: Callable[[str], None] = lambda stage: None
    stages: dict[str, Effort] = field(default_factory=dict)
    signs: Counter[str] = field(default_factory=Counter)  # for each sign of trouble, the images that it concerns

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
