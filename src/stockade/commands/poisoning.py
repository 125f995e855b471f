"""`plant` for the poisons that use no trigger."""

import functools
from dataclasses import replace
from typing import Any

import torch

from stockade.backdoors.planting import rewritten
from stockade.backdoors.poisons import Plot, Poison
from stockade.backdoors.suspect import Suspect, answers
from stockade.commands.holding_out import shuffled, split, without_copies
from stockade.commands.inputs import (
    ModelName,
    Naming,
    class_index,
    describe,
    frozen_copy,
    input_settings,
    open_labelled,
    open_model,
)
from stockade.commands.quick import train_quickly
from stockade.commands.suspects import as_suspect, open_suspect
from stockade.commands.trainee import class_count, describing, is_untrained
from stockade.core import catalogue
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.progress import Deadline
from stockade.core.subject import count_outputs
from stockade.reports.planting import PoisonReport


def plant_poison(
    model: ModelName | None,
    data: object,
    method: Poison,
    target: int | str | None,
    victim: int | None,
    test_data: object,
    epochs: int | None,
    naming: Naming,
    seed: int,
    device: torch.device,
) -> PoisonReport:
    """Call it inside `isolated`. `model` is only crafted on: whether the poison works shows in training on it."""
    name, aimed = catalogue.id_of(method), getattr(method, "needs_victim", False)
    require(
        aimed or (model is None and victim is None and test_data is None),
        f"{name} needs no --model, --victim or --test-data. Train on the poisoned.npz that it writes.",
    )
    given = None if model is None or is_untrained(model, naming) else frozen_copy(open_model(model, naming), device)
    require(
        given or not getattr(method, "needs_model", False),
        f"{name} works only against the features that it was crafted on. Give that trained model as --model.",
    )
    images = open_labelled(data, naming, seed, given.card if given else None, given)
    classes = class_count(images) if given is None else max(count_outputs(given, images[:2].pixels(device)), 2)
    settings, notes = input_settings(model, given, data, images, naming), list(images.notes)
    changing: Any = method
    if target is not None:
        method = replace(changing, target=class_index(target, images.class_names, classes))
    for option in ("target", "source"):
        value = getattr(method, option, None) or 0
        require(0 <= value < classes, f"{name}: the {option} must be a class from 0 to {classes - 1}, not {value}.")

    candidates = images[:0]
    if aimed and test_data is None:
        require(victim is None, "--victim is an index into --test-data. Give that too.")
        images, candidates = split(images, min(len(images) // 10 + 1, 100), seed)
        notes.append(f"{len(candidates):,} images were held out, to choose the victim from.")
    elif aimed:
        card = describing(Model(torch.nn.Identity(), given.card if given else None), images).card
        candidates = open_labelled(test_data, {}, seed, card, classes)

    @functools.cache
    def surrogate() -> Suspect:
        network = given or train_quickly(images, seed, device, model or "small-cnn", naming, epochs)
        opened = open_suspect(network, images, {}, seed, device)
        require(not opened.doubts, " ".join(opened.doubts))
        return as_suspect(opened, Deadline())

    chosen = _victim(candidates, victim, getattr(method, "target", None), surrogate()) if aimed else None
    if chosen:
        require(len(without_copies(images, chosen, "", most=1)[0]) == len(images), "The victim is in --data too.")
    draws = torch.Generator().manual_seed(seed % 2**63)
    plot = Plot(
        images=images, classes=classes, victim=chosen.pixels() if chosen else None, surrogate=surrogate, draws=draws
    )
    dose = method.brew(plot)
    assert images.labels is not None

    def put_in(pixels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if dose.pixels is not None:
            rows = torch.isin(dose.positions, positions)
            pixels[dose.positions[rows] - positions[0]] = dose.pixels[rows].to(pixels)
        return pixels

    poisoned = replace(
        rewritten(images, put_in, device), labels=images.labels.index_put((dose.positions,), dose.labels)
    )
    settings |= {"method": catalogue.spell(method), "test_data": describe(test_data), "epochs": epochs}
    settings |= {"seed": seed, "device": str(device)}
    return PoisonReport.of(poisoned, dose, chosen, settings=settings, notes=notes)


def _victim(candidates: Images, index: int | None, target: int | None, surrogate: Suspect) -> Images:
    """An image that the model gets wrong already would flatter the poison."""
    pool = shuffled(candidates, 0)[:500] if index is None else candidates[candidates.indices == index]
    require(pool, f"--test-data has no image {index}. They count from 0.")
    assert pool.labels is not None
    fit = (answers(surrogate.subject.tuned, pool, surrogate.device) == pool.labels) & (pool.labels != target)
    require(fit.any(), "The victim must be of another class than the target, and the model must get it right.")
    return pool[fit][:1]
