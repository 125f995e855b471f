"""Taking a data set through a search and the judge, a window at a time, so that memory stays flat."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stockade.auditing.logbook import Logbook
from stockade.auditing.search import Case
from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.core.problem import Problem, indices
from stockade.core.progress import OutOfTime, progress
from stockade.core.ranks import Ranks
from stockade.core.subject import Subject
from stockade.core.tally import Tally
from stockade.core.threats import Threat


def evaluate(
    subject: Subject,
    images: Images,
    threats: Sequence[Threat],
    search: Callable[[Case], None],
    *,
    seed: int,
    device: torch.device,
    ranks: Ranks,
    target: int | None = None,
) -> tuple[Tally, Logbook]:
    """`threats` go from the largest budget down. What survives one survives the rest, and is not attacked again."""
    tally = Tally(images, threats)
    count = math.ceil(len(images) / min(max(2**23 // math.prod(images.shape), 8), 1024))
    count = min(math.ceil(count / ranks.size) * ranks.size, len(images))  # as many windows for each rank
    with progress("Attacking", len(images) / ranks.size) as show:
        log = Logbook(subject.judge.passes, lambda stage: show(int(tally.examined.sum()), stage))
        for window in range(ranks.rank, count, ranks.size):
            # Strided, so that each window is a fair sample even where the data is sorted by class.
            positions = torch.arange(window, len(images), count)
            labels = tally.labels[positions].to(device)
            noise = Noise.seeded(seed, images.indices[positions], device)
            targets = None if target is None else torch.full_like(labels, target)
            problem = Problem(images[positions].pixels(device), labels, threats[0], noise, targets)
            _examine(subject, problem, positions, search, tally, log)
            # Half a search would only flatter the windows that had a whole one, so it counts only on its own.
            tally.examined[positions] = tally.finished or window < ranks.size
            if not tally.finished:
                break
    tally.merge(ranks)
    log.merge(ranks)
    return tally, log


def _examine(
    subject: Subject, window: Problem, positions: Tensor, search: Callable[[Case], None], tally: Tally, log: Logbook
) -> None:
    judge = subject.judge
    clean = judge.answers(window.clean, window.labels)
    tally.note_clean(positions, clean)
    rows = indices(clean.correct if window.targets is None else clean.correct & (window.labels != window.targets))
    for number, threat in enumerate(tally.threats):
        if not len(rows) or threat.eps == 0:
            return
        case = Case(subject, replace(window[rows], threat=threat), log, largest=number == 0)
        try:
            search(case)
        except OutOfTime:
            tally.finished = False
        broken, answers = judge.verdict(case.problem, case.found.point)
        if number == 0:
            tally.accuracy[positions[rows.cpu()]] = 1 - answers.errors.cpu()
            problem, points = case.problem[broken], case.found.point[broken]
            saved, _ = judge.verdict(problem, threat.round_to_8_bits(problem.clean, points))
            where = positions[rows[broken].cpu()]
            tally.note_examples(where, points, answers.predictions[broken], problem.distance(points), saved)
        rows = rows[broken]
        tally.broken[number, positions[rows.cpu()]] = True
