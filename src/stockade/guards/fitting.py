"""Putting guards in front of a model: checking their order, fitting each in turn, and setting thresholds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core import catalogue
from stockade.core.borrowing import copy_of, reseed
from stockade.core.errors import InputError, first_line, require
from stockade.core.guarded import Context, Guard, State
from stockade.core.images import Images
from stockade.core.progress import progress
from stockade.guards.lesson import Lesson

ROLES = "detector or purifier or extraction-defence or monitor"
_MOST = 10_000  # of any count, such as steps or draws, so that no folder can ask for endless work
_VERBS = ("purify", "score", "classify", "p_value", "respond", "watch")


def resolve_guard(method: object) -> Any:
    made = catalogue.resolve(copy_of(method).eval() if isinstance(method, nn.Module) else method, ROLES, object)
    require(
        any(hasattr(made, verb) for verb in _VERBS),
        f"{method!r} is no guard. Give an id, or an object that has one of: {', '.join(_VERBS)}.",
    )
    return made


def plain_options(method: object) -> dict[str, Any]:
    """Those that JSON can hold."""
    options = catalogue.options_of(method) or getattr(method, "__dict__", {})
    plain = {name: value for name, value in options.items() if isinstance(value, int | float | str | None)}
    return {name: value for name, value in plain.items() if name != "training" and not name.startswith("_")}


def check_stack(methods: Sequence[Any]) -> None:
    require(len(methods) <= 16, f"A model takes at most 16 guards, not {len(methods)}.")
    for number, method in enumerate(methods):
        name = catalogue.id_of(method)
        for option, value in plain_options(method).items() if name in catalogue.CATALOGUE else ():
            fits = option == "samples" or not isinstance(value, int) or value <= _MOST
            require(fits, f"{name}: {option} can be at most {_MOST:,}, not {value}.")
        for later in methods[number + 1 :] if hasattr(method, "respond") else ():
            other = catalogue.id_of(later)
            require(
                not getattr(later, "exact", False) and (hasattr(later, "respond") or hasattr(later, "watch")),
                f"{name} changes the model's answer, so {other} must come before it.",
            )
            require(
                not (hasattr(method, "watch") and hasattr(later, "respond")) or getattr(later, "keeps_label", False),
                f"{other} could change {name}'s labels, and spoil its evidence. Give {name} last, and once.",
            )
        for later in methods[number + 1 :] if hasattr(method, "classify") else ():
            other = catalogue.id_of(later)
            require(
                not getattr(method, "last", False) or hasattr(later, "respond") or hasattr(later, "watch"),
                f"{name} has networks of its own, so no guard can follow it.",
            )
            require(
                not (hasattr(later, "score") or hasattr(later, "p_value")),
                f"{name} changes how the model runs, so the detector {other} must come before it.",
            )


def is_calibrated(method: object) -> bool:
    return hasattr(method, "score") and not hasattr(method, "threshold")


def fit_guard(method: Any, lesson: Lesson, held_out: Images, false_alarms: float) -> Guard:
    """A detector's threshold comes from `held_out`, which nothing else has seen."""
    reseed(lesson.seed + len(lesson.front.guards), lesson.device)
    state = method.fit(lesson) if hasattr(method, "fit") else State()
    require(isinstance(state, State), f"{catalogue.id_of(method)}.fit must return a stockade.core.guarded.State.")
    record = {"id": catalogue.id_of(method), "options": plain_options(method), "layout": state.layout}
    record["own"] = not type(method).__module__.startswith("stockade.")
    record["false_alarms"] = false_alarms if is_calibrated(method) else None
    guard = Guard(method, state, record).to(lesson.device).eval().requires_grad_(False)
    _try_out(guard, lesson)
    if is_calibrated(method):
        scores = []
        with progress("Setting the threshold", len(held_out)) as show:
            for chunk in held_out.chunks(2**19):
                pixels = lesson.each(lesson.front.purified, chunk.pixels(lesson.device))
                scores.append(lesson.measure(guard.score, state, pixels))
                show(sum(map(len, scores)))
        guard.threshold, guard.spread = threshold_for(torch.cat(scores), false_alarms)
    return guard


def threshold_for(scores: Tensor, false_alarms: float) -> tuple[Tensor, Tensor]:
    """The order statistic that a new clean score exceeds with at most this chance, and the scores' spread."""
    rank = math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9)
    low, high = scores.double().quantile(scores.new_tensor([0.05, 0.95]).double())
    spread = (high - low).float() / 3.29  # the standard deviation, were they normal; outliers do not move it
    return scores.kthvalue(rank).values, spread if spread > 0 else torch.ones_like(spread)


def _try_out(guard: Guard, lesson: Lesson) -> None:
    """A user's own guard gets a clear error here, and not in the middle of an audit."""
    name, pixels = guard.record["id"], lesson.each(lesson.front.purified, lesson.raw[:3].pixels(lesson.device))
    shapes = {"purify": pixels.shape, "score": pixels.shape[:1], "classify": (len(pixels), lesson.classes)}
    if guard.has("respond"):
        answers = replace(lesson.front, guards=[guard]).serve(pixels)[0]
        require(
            answers.shape == shapes["classify"] and (answers >= 0).all() and ((answers.sum(1) - 1).abs() < 1e-3).all(),
            f"{name}.respond must return a row of probabilities for each image, which sums to 1.",
        )
    for verb, shape in shapes.items():
        if guard.has(verb):
            given = pixels.clone()
            try:
                with torch.no_grad():
                    context = Context(lesson.front.bare(given), guard.state, lesson.device)
                    result = getattr(guard.method, verb)(given, context)
            except TypeError as error:
                raise InputError(f"{name}.{verb}(pixels, context) failed with {first_line(error)}.") from error
            require(
                isinstance(result, Tensor) and result.shape == shape and not result.isnan().any(),
                f"For {len(pixels)} images, {name}.{verb} must return a tensor of shape {tuple(shape)}, without NaN.",
            )
            require(torch.equal(given, pixels), f"{name}.{verb} changes its input in place. Let it work on a copy.")


def after(lesson: Lesson, guard: Guard) -> Lesson:
    """The lesson for the next guard."""
    return replace(lesson, front=replace(lesson.front, guards=[*lesson.front.guards, guard]), notes=[])
