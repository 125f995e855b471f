"""The self-checks and the limits of a search, in words for someone outside the field."""

from stockade.auditing.logbook import Logbook
from stockade.auditing.race import RIVALS
from stockade.core.classifier import Passes
from stockade.core.judge import DRAWS
from stockade.core.subject import Subject
from stockade.core.threats import Threat

Check = dict[str, str | bool]


def _check(name: str, found: object, if_found: str, otherwise: str) -> Check:
    return {"name": name, "found": bool(found), "detail": if_found if found else otherwise}


def model_checks(subject: Subject) -> list[Check]:
    readout = subject.judge.readout
    checks = [
        _check(
            "Randomness",
            subject.judge.random,
            f"The model is random. Each verdict is the majority of {DRAWS} fresh draws, made after the search.",
            "The model gave the same answer each time it was asked.",
        ),
        _check(
            "Squashed outputs",
            readout.kind != "logits",
            f"The model ends in a {readout.kind}, which flattens gradients, so the search used the scores before it. "
            "If that reading is wrong, set --outputs.",
            "The outputs were read as raw scores (logits).",
        ),
    ]
    if readout.classes < 4:
        single = "Its single output was read as two classes. " if readout.outputs == 1 else ""
        detail = f"The model has {readout.classes} classes. {single}Any loss that needs more gave way to the margin."
        checks.append(_check("Few classes", True, detail, ""))
    if subject.gradient_error:
        checks.append(_check("No gradients", True, f"Differentiating the model fails ({subject.gradient_error}).", ""))
    return checks


def adaptive_checks(log: Logbook) -> list[Check]:
    signs = log.signs
    if not signs["checked"]:
        return [_check("Masked gradients", False, "", "No image outlasted the first steps, so none can be masked.")]
    masking = {
        "rounding": "The model rounds values, which hides its gradients, so they were passed straight through.",
        "preprocessing": "The model's preprocessing hides its gradients, so they were taken from behind it.",
        "masked": f"Blind search did as well as gradients, so all {signs['masked']:,} images then left got a full one.",
    }
    seen = " ".join(words for sign, words in masking.items() if signs[sign])
    return [
        _check("Masked gradients", seen, seen, "On a sample, neither repaired gradients nor blind search did better."),
        _check(
            "Zero or useless gradients",
            signs["stuck"],
            f"Gradients were zero, NaN or no help on {signs['stuck']:,} images. None of them was dropped early, "
            "and those that held got a full gradient-free search.",
            "Gradient steps made progress on every image.",
        ),
        _check(
            "Rugged loss",
            signs["rugged"],
            "Short searches did not converge, so the search went on with longer runs, restarts and blind search.",
            "Short searches converged: longer ones on a sample gained little more.",
        ),
    ]


def autoattack_checks(log: Logbook, images: int) -> list[Check]:
    wins = log.signs["blind wins"]
    return [
        _check(
            "Masked gradients",
            wins > 0.002 * images,
            f"Blind search broke {wins:,} images that gradients could not, so this figure may be too high. "
            "Run the default audit too.",
            "Blind search added next to nothing to the gradient attacks.",
        )
    ]


def attack_checks(before: Passes, after: Passes) -> list[Check]:
    flat, gradients = int(after.flat - before.flat), after.backward - before.backward
    detail = (
        f"{flat:,} of {gradients:,} gradients were zero or NaN, so this attack may have failed where another "
        "would not. Add --with bpda, or run an audit."
    )
    return [_check("Zero gradients", flat, detail, "Every gradient was usable.")]


def not_tried(subject: Subject, threat: Threat, log: Logbook | None) -> list[str]:
    """`log` is that of an adaptive audit, which says what it found no reason to do."""
    limits = [
        f"Changes beyond {threat}, or of other kinds: patches, rotations, blur, or changes in the physical world.",
        "Proof. An image that held was not broken by this search; a stronger one might still break it.",
        "Other risks: backdoors, poisoned training data, privacy leaks and model theft.",
    ]
    if log is None:
        return limits
    if subject.judge.readout.classes > RIVALS + 1:
        limits.append(f"Aiming at more than the {RIVALS} likeliest wrong classes of each image.")
    if log.signs["checked"]:
        limits.append("Long searches on images much further from a wrong answer than any sampled image could move.")
    if not log.signs["masked"]:
        limits.append("A full gradient-free search of every image, since the self-checks gave no reason for one.")
    if not log.signs["transfer"]:
        limits.append("Transfer of examples made on another model. Name one with --transfer-from.")
    return limits
