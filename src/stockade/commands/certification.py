"""`certify`."""

import time
from pathlib import Path
from typing import Any, Protocol, Unpack, runtime_checkable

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
    with_training_noise,
)
from stockade.core import catalogue
from stockade.core.borrowing import borrowed, choose_device, isolated
from stockade.core.errors import require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.problem import Problem
from stockade.core.progress import progress
from stockade.core.ranks import current_ranks
from stockade.core.subject import Subject
from stockade.core.threats import L2, Threat
from stockade.guards.smoothing import RandomizedSmoothing
from stockade.reports.certificate import CertificateReport

_SMOOTHING = "randomized-smoothing"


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
    method: str | Certificate | RandomizedSmoothing | None = None,
    min_robust: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> CertificateReport:
    """How many images are proved to stay right, whatever the attack? This is a lower bound on robust accuracy.

    Args:
        method: By default "ibp" in Linf, and "randomized-smoothing" in L2. The first needs a model that was trained
            with it, and the second one that was trained with the add-on gaussian-noise.
        min_robust: Sets `report.passed`: whether at least this share is proved.
    """
    started, method = time.perf_counter(), method or (_SMOOTHING if isinstance(threat, L2) else "ibp")
    prover: Any = catalogue.resolve(method, "objective or purifier", object)
    smoothing = isinstance(prover, RandomizedSmoothing)
    require(
        smoothing or isinstance(prover, Certificate),
        f"{catalogue.id_of(prover)} proves nothing. Use --method ibp or randomized-smoothing.",
    )
    threat = check_threat(threat, getattr(prover, "norms", ("linf", "l2", "l1")), catalogue.id_of(prover))
    check_gate(min_robust)
    check_options(naming, Naming)
    current_ranks().once(lambda: CertificateReport.check_destination(out, force))
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device), borrowed(opened := open_model(model, naming), device) as module:
        prover = with_training_noise(prover, module)
        if smoothing and isinstance(module, Guarded) and [one.record["id"] for one in module.stages] == [_SMOOTHING]:
            require(module.guards[0].method.sigma == prover.sigma, "The model's guard has another sigma. Leave it out.")
            module = module.unguarded()
        images = open_labelled(data, naming, seed, opened.card, module)
        subject = Subject.prepare(module, images, device, tuning=smoothing)
        require(not subject.guards, "No proof covers the model's guards. Certify the bare model, or audit this one.")
        require(
            not subject.judge.random,
            "The model is random, and interval bounds and smoothing cover only fixed functions.",
        )
        if smoothing:
            radii = _radii(prover, subject, images, threat, seed, device)
            correct, proved = radii >= 0, radii >= threat.eps
        else:
            correct, proved = _proofs(prover, module, subject, images, threat, seed, device)

    settings = input_settings(model, opened, data, images, naming)
    settings |= {"method": catalogue.spell(prover) if smoothing else catalogue.id_of(prover), "device": str(device)}
    settings |= {"norm": threat.norm, "eps": threat.eps, "seed": seed}
    report = CertificateReport.of(images, correct, proved, threat, settings)
    report.notes = [*opened.card.notes, *images.notes]
    if smoothing:
        report.describe_smoothing(radii, prover.size, prover.alpha)
    if report.certified_correct < (report.images if smoothing else report.clean_correct) / 10:
        needed = f"--with gaussian-noise:sigma={prover.size:g}" if smoothing else "--method ibp at this budget"
        report.warnings.append(
            "Little was proved, which says nothing against the model: these bounds are tight only after "
            f"stockade train {needed}. An audit gives the upper bound."
        )
    if min_robust is not None:
        report.min_robust, report.passed = float(min_robust), bool(report.certified_accuracy >= min_robust)
    return report.conclude(started, out, force)


def _proofs(
    prover: Certificate,
    module: nn.Module,
    subject: Subject,
    images: Images,
    threat: Threat,
    seed: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Which images are right, and which are proved to stay so."""
    prover.check(module, images[:8].pixels(device))
    correct, proved = torch.zeros(2, len(images), dtype=torch.bool)
    with progress("Certifying", len(images)) as show:
        for positions in torch.arange(len(images)).split(subject.judge.batch_size):
            part = images[positions]
            assert part.labels is not None
            problem = Problem.of(part.pixels(device), part.labels.to(device), threat, seed=seed)
            correct[positions] = subject.judge.answers(problem.clean, problem.labels).correct.cpu()
            proved[positions] = prover.holds(module, problem).cpu() & correct[positions]
            show(int(positions[-1]) + 1)
    return correct, proved


def _radii(
    prover: RandomizedSmoothing, subject: Subject, images: Images, threat: Threat, seed: int, device: torch.device
) -> Tensor:
    assert images.labels is not None
    require(
        (most := prover.radius(prover.samples)) >= threat.eps,
        f"With sigma {prover.size:g} and {prover.samples:,} samples, no radius above {max(most, 0):.3g} can be proved. "
        "Lower --eps, or raise those, as in --method randomized-smoothing:samples=100000.",
    )
    radii = torch.zeros(len(images), dtype=torch.float64)
    with progress("Certifying", len(images)) as show:
        for at, (index, label) in enumerate(zip(images.indices.tolist(), images.labels.tolist(), strict=True)):
            radii[at] = prover.certify(subject, images[at : at + 1].pixels(device)[0], label, noise_seed(seed, index))
            show(at + 1)
    return radii


def noise_seed(seed: int, index: int) -> int:
    """An image's noise depends on its place in the whole input, and not on which others were chosen."""
    return (seed * 1_000_003 + index) % 2**63
