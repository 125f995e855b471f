"""The self-checks and the limits of a search, in words for someone outside the field."""

from stockade.auditing.logbook import Signs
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
    scores = "the scores before them" if readout.intercepted else "their logarithms"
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
            f"The outputs were read as {readout.kind} values, which flatten gradients, so the search used {scores}. "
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


_REPAIRS = {
    "rounding": "The model rounds values, which hides its gradients, so they were passed straight through.",
    "detached": "Part of the model is cut off from its gradients, so it was reconnected.",
    "preprocessing": "The model's preprocessing hides its gradients, so they were taken from behind it.",
    "surrogate": "The model makes choices that no gradient passes, so the scores behind them were attacked too.",
    "steep": "The model's gradients swing wildly between nearby images, so they were averaged over noise.",
}


def adaptive_checks(signs: Signs) -> list[Check]:
    if not signs.checked:
        return []
    masking = [words for repair, words in _REPAIRS.items() if repair in signs.repairs]
    if signs.masked:
        masking.append(f"Gradients could not be trusted, so {signs.masked:,} images got a full search without them.")
    return [
        _check(
            "Masked gradients",
            masking,
            " ".join(masking),
            "On a sample, gradients predicted how the answers move, and no repair or blind search did better.",
        ),
        _check(
            "Zero or useless gradients",
            signs.stuck,
            f"Gradients were zero, NaN or no help on {signs.stuck:,} images. None of them was dropped early, "
            "and those that held got a full gradient-free search.",
            "Gradient steps made progress on every image that held.",
        ),
        _check(
            "Rugged loss",
            signs.rugged,
            "Short searches did not converge, so the search went on with longer runs, restarts and blind search.",
            "Short searches converged: longer ones on a sample gained little more.",
        ),
    ]


def is_groundless(signs: Signs, survivors: int) -> bool:
    """Whether most images held only because the search had nothing to climb."""
    return 2 * (signs.flat + signs.outlasted_blind) > survivors > 0


def adaptive_warnings(signs: Signs, survivors: int) -> list[str]:
    remedy = "Audit the network without the stage that hides them, or name that network with --transfer-from."
    if signs.outlasted_blind and survivors:
        gate = " and passes no gate" * is_groundless(signs, survivors)
        return [
            f"Some images held behind a guard that gives no gradient, so the figure may be far too high{gate}. "
            "Write the guard's score in PyTorch, and give it to stockade guard."
        ]
    if is_groundless(signs, survivors):
        return [
            "No change within the budget moved the scores of most images that held, so this figure says little and "
            f"passes no gate. The model hides both scores and gradients. {remedy}"
        ]
    if signs.held_blind and survivors:
        return [f"Some images held where the gradients could not be trusted, so the figure may be too high. {remedy}"]
    return []


def autoattack_checks(signs: Signs, images: int) -> list[Check]:
    wins = signs.blind_wins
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


def beyond_the_siege(signs: Signs) -> list[str]:
    hand_made = (
        "An attack written by hand for these guards. Such attacks have broken most published guards, so take no "
        "figure above the bare model's on trust."
    )
    return [hand_made] * bool(signs.outlasted_guards)


def not_tried(threat: Threat) -> list[str]:
    return [
        f"Changes beyond {threat}, or of other kinds: patches, rotations, blur, or changes in the physical world.",
        "Proof. An image that held was not broken by this search; a stronger one might still break it.",
        "Other risks: backdoors, poisoned training data, privacy leaks and model theft.",
    ]


def skipped_by_adaptive(signs: Signs, classes: int) -> list[str]:
    """What a finished search, which left some images standing, found no reason to do."""
    skipped = ["Long searches on images much further from a wrong answer than any sampled image could move."]
    if classes > RIVALS + 1:
        skipped.append(f"Aiming at more than the {RIVALS} likeliest wrong classes of each image.")
    if not signs.masked:
        skipped.append("A full gradient-free search of every image, since the self-checks gave no reason for one.")
    if not signs.transferred:
        skipped.append("Transfer of examples made on another model. Name one with --transfer-from.")
    return skipped
