"""`certify`."""

import time
from collections.abc import Callable
from numbers import Integral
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
from stockade.core.errors import InputError, require
from stockade.core.guarded import Context, Guard, Guarded
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.problem import Problem
from stockade.core.progress import counter, progress
from stockade.core.ranks import current_ranks
from stockade.core.subject import Subject
from stockade.core.threats import L2, Threat
from stockade.guards.patch_guard import PatchGuard
from stockade.guards.smoothing import RandomizedSmoothing
from stockade.reports.certificate import CertificateReport, Proof
from stockade.reports.robustness import power
from stockade.training.objectives.dpa import Dpa, tolerances

_SMOOTHING = "randomized-smoothing"
_OWN = {"dpa": "train", "patch-guard": "guard"}  # and the command that makes such a model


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
    threat: Threat | None = None,
    *,
    method: str | Certificate | RandomizedSmoothing | None = None,
    poisons: int | None = None,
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
            with it, and the second one that was trained with the add-on gaussian-noise. Without a threat it is "dpa"
            or "patch-guard", whichever the model was made with.
        poisons: For dpa: how many training images the attacker may add or remove. By default 1.
        min_robust: Sets `report.passed`: whether at least this share is proved.
    """
    started = time.perf_counter()
    check_gate(min_robust)
    check_options(naming, Naming)
    current_ranks().once(lambda: CertificateReport.check_destination(out, force))
    seed, device, opened = check_seed(seed), choose_device(device), open_model(model, naming)
    prover = _choose(method, threat, opened)
    name = catalogue.id_of(prover)
    require(poisons is None or name == "dpa", "--poisons is for a model that was trained with dpa.")
    require(isinstance(poisons or 0, Integral) and (poisons or 0) >= 0, f"poisons is a count, not {poisons}.")

    with isolated(seed, device), borrowed(opened, device) as module:
        prover = with_training_noise(prover, module)
        stages = [one.record["id"] for one in module.stages] if isinstance(module, Guarded) else []
        guard = module.guards[0] if isinstance(module, Guarded) and stages == [name] else None
        if guard and isinstance(module, Guarded):
            require(name != _SMOOTHING or guard.method.sigma == prover.sigma, "The model's guard has another sigma.")
            module = module.unguarded()
        images = open_labelled(data, naming, seed, opened.card, module)
        subject = Subject.prepare(module, images, device, tuning=name == _SMOOTHING)
        require(not subject.guards, "No proof covers the model's guards. Certify the bare model, or audit this one.")
        require(not subject.judge.random, "The model is random, and these proofs cover only fixed functions.")
        if isinstance(prover, Dpa):
            proof = _against_poison(subject, images, 1 if poisons is None else int(poisons), device)
        elif isinstance(prover, PatchGuard):
            proof = _against_patches(guard, subject, images, device)
        elif isinstance(prover, RandomizedSmoothing):
            assert threat is not None
            proof = _by_smoothing(prover, subject, images, threat, seed, device)
        else:
            assert threat is not None
            proof = _by_bounds(prover, module, subject, images, threat, seed, device)

    settings = input_settings(model, opened, data, images, naming)
    settings |= {"method": name if isinstance(prover, Certificate) else catalogue.spell(prover), "device": str(device)}
    settings |= {"norm": threat and threat.norm, "eps": threat and threat.eps, "poisons": poisons, "seed": seed}
    report = CertificateReport.of(images, proof, settings)
    report.notes = [*opened.card.notes, *images.notes, *proof.notes]
    if min_robust is not None:
        report.min_robust, report.passed = float(min_robust), bool(report.certified_accuracy >= min_robust)
    return report.conclude(started, out, force)


def _choose(method: object, threat: Threat | None, model: Model) -> Any:
    """dpa and patch-guard are part of the model, which holds their options and what they withstand."""
    records: list[Any] = [part.record for part in (*model.edits, *getattr(model, "guards", ()))]
    own = {one["id"]: catalogue.method_class(one["id"])(**one["options"]) for one in records if one["id"] in _OWN}
    if method is None:
        method = next(iter(own)) if own and threat is None else _SMOOTHING if isinstance(threat, L2) else "ibp"
    prover: Any = catalogue.resolve(method, "objective or purifier", object)
    name = catalogue.id_of(prover)
    if name in _OWN:
        require(name in own, f"The model was not made with {name}. Run stockade {_OWN[name]} --method {name} first.")
        require(threat is None, f"{name}'s proof is not about a budget of pixel values. Leave out --eps.")
        require(
            prover in (own[name], type(prover)()), f"The model has {catalogue.spell(own[name])}. Leave out --method."
        )
        return own[name]
    require(
        isinstance(prover, RandomizedSmoothing | Certificate),
        f"{name} proves nothing. Use --method ibp, randomized-smoothing, dpa or patch-guard.",
    )
    check_threat(threat, getattr(prover, "norms", ("linf", "l2", "l1")), name)
    return prover


def _in_batches(
    images: Images, subject: Subject, device: torch.device, work: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """`work` takes pixels and labels, and gives whether each is right, and what is proved of it."""
    results = []
    with counter("Certifying", len(images)) as tick:
        for positions in torch.arange(len(images)).split(subject.judge.batch_size):
            part = images[positions]
            assert part.labels is not None
            results.append(work(part.pixels(device), part.labels.to(device)))
            tick(len(part))
    correct, proved = (torch.cat(column).cpu() for column in zip(*results, strict=True))
    return correct, proved


def _loose(needed: str) -> str:
    return (
        "Little was proved, which says nothing against the model: these bounds are tight only after "
        f"stockade train {needed}. An audit gives the upper bound."
    )


def _by_bounds(
    prover: Certificate,
    module: nn.Module,
    subject: Subject,
    images: Images,
    threat: Threat,
    seed: int,
    device: torch.device,
) -> Proof:
    def work(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        problem = Problem.of(pixels, labels, threat, seed=seed)
        return subject.judge.answers(pixels, labels).correct, prover.holds(module, problem)

    prover.check(module, images[:8].pixels(device))
    correct, holds = _in_batches(images, subject, device, work)
    return Proof(
        correct=correct,
        proved=correct & holds,
        power=power(threat),
        basis="The proof follows the range of every value through the model in float32, with a small allowance for "
        "rounding.",
        warnings=[_loose("--method ibp at this budget")] * bool((correct & holds).sum() < correct.sum() / 10),
    )


def _against_poison(subject: Subject, images: Images, poisons: int, device: torch.device) -> Proof:
    def work(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        votes = subject.original(pixels).ceil().long()
        return votes.argmax(1) == labels, tolerances(votes)

    require(
        [edit.record["id"] for edit in subject.modules["original"].edits] == ["dpa"],  # type: ignore[union-attr]
        "The model was edited after dpa, so the proof does not cover it.",
    )
    correct, tolerated = _in_batches(images, subject, device, work)
    return Proof(
        correct=correct,
        proved=correct & (tolerated >= poisons),
        power=f"add or remove {poisons:,} training image{'s' * (poisons != 1)}",
        basis="Each training image belongs to one voter, so it can change one vote at most. A wrong label counts as "
        "one image, and a changed image as two. The classes, the images' size and channels, the recipe and the "
        "starting weights are taken as fixed.",
        radii=tolerated.double().where(correct, -1),
        radius_name="Training images added or removed",
    )


def _against_patches(guard: Guard | None, subject: Subject, images: Images, device: torch.device) -> Proof:
    if guard is None:
        raise InputError("No proof covers the model's other guards. Guard it with patch-guard alone.")
    bare, side = subject.pipeline([], "original").bare, guard.method.patch

    def work(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return guard.method.proofs(pixels, labels, Context(bare(pixels), guard.state, device))

    correct, holds = _in_batches(images, subject, device, work)
    return Proof(
        correct=correct,
        proved=correct & holds,
        power=f"replace one square of {side} x {side} pixels, anywhere and with anything,",
        basis="Such a patch reaches one window of the model's evidence. The proof tries every window.",
    )


def _by_smoothing(
    prover: RandomizedSmoothing, subject: Subject, images: Images, threat: Threat, seed: int, device: torch.device
) -> Proof:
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
    few = (radii >= threat.eps).sum() < len(images) / 10
    return Proof(
        correct=radii >= 0,
        proved=radii >= threat.eps,
        power=power(threat),
        basis=f"Each proof rests on votes over random noise, and is wrong with a chance of at most {prover.alpha}. "
        "An image on which the votes are too close counts as wrong.",
        subject=f"Smoothed with noise of {prover.size:g}, the model",
        radii=radii,
        alpha=prover.alpha,
        warnings=[_loose(f"--with gaussian-noise:sigma={prover.size:g}")] * bool(few),
        notes=[
            "The proof is for the smoothed model, not for single answers of this one. "
            f"To deploy it: stockade guard --method randomized-smoothing:sigma={prover.size:g}"
        ],
    )


def noise_seed(seed: int, index: int) -> int:
    """An image's noise depends on its place in the whole input, and not on which others were chosen."""
    return (seed * 1_000_003 + index) % 2**63
