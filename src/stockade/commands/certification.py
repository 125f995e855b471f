"""`certify`."""

import time
from pathlib import Path
from typing import Protocol, Unpack, runtime_checkable

import torch
from torch import Tensor, nn

from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_gate,
    check_options,
    check_seed,
    check_threat,
    input_settings,
    open_labelled,
    open_model,
)
from stockade.core import catalogue
from stockade.core.borrowing import borrowed, choose_device, isolated
from stockade.core.errors import require
from stockade.core.problem import Problem
from stockade.core.progress import progress
from stockade.core.ranks import current_ranks
from stockade.core.subject import Subject
from stockade.core.threats import Threat
from stockade.reports.certificate import CertificateReport


@runtime_checkable
class Certificate(Protocol):
    """A method that can prove robustness."""

    def check(self, model: nn.Module, probe: Tensor) -> None:
        """Refuse a model that the proof does not cover."""
        ...

    def holds(self, model: nn.Module, problem: Problem) -> Tensor:
        """For each image, whether it is proved right everywhere within the budget."""
        ...


def certify(
    model: ModelName,
    data: object,
    threat: Threat,
    *,
    method: str | Certificate | None = None,
    min_robust: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> CertificateReport:
    """How many images are proved to stay right, whatever the attack? This is a lower bound on robust accuracy.

    Args:
        method: "ibp", the default. It proves next to nothing of a model that was not trained with it.
        min_robust: Sets `report.passed`: whether at least this share is proved.
    """
    started, prover = time.perf_counter(), catalogue.resolve(method or "ibp", "objective", object)
    require(isinstance(prover, Certificate), f"{catalogue.id_of(prover)} proves nothing. Use --method ibp.")
    assert isinstance(prover, Certificate)
    threat = check_threat(threat, getattr(prover, "norms", ("linf", "l2", "l1")), catalogue.id_of(prover))
    check_gate(min_robust)
    check_options(naming, Naming)
    current_ranks().once(lambda: CertificateReport.check_destination(out, force))
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device), borrowed(opened := open_model(model, naming), device) as module:
        images = open_labelled(data, naming, seed, opened.card, module)
        judge = Subject.prepare(module, images, device, tuning=False).judge
        require(not judge.random, "The model is random, and interval bounds cover only fixed functions.")
        prover.check(module, images[:8].pixels(device))
        correct, proved = torch.zeros(2, len(images), dtype=torch.bool)
        with progress("Certifying", len(images)) as show:
            for positions in torch.arange(len(images)).split(judge.batch_size):
                part = images[positions]
                assert part.labels is not None
                problem = Problem.of(part.pixels(device), part.labels.to(device), threat, seed=seed)
                correct[positions] = judge.answers(problem.clean, problem.labels).correct.cpu()
                proved[positions] = prover.holds(module, problem).cpu() & correct[positions]
                show(int(positions[-1]) + 1)

    settings = input_settings(model, opened, data, images, naming)
    settings |= {"method": catalogue.id_of(prover), "norm": threat.norm, "eps": threat.eps, "device": str(device)}
    report = CertificateReport.of(images, correct, proved, threat, settings | {"seed": seed})
    report.notes = [*opened.card.notes, *images.notes]
    if report.certified_correct < report.clean_correct / 10:
        report.warnings.append(
            "Little was proved, which says nothing against the model: these bounds are tight only after "
            "stockade train --method ibp at this budget. An audit gives the upper bound."
        )
    if min_robust is not None:
        report.min_robust, report.passed = float(min_robust), bool(report.certified_accuracy >= min_robust)
    return report.conclude(started, out, force)
