"""`steal`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.commands.holding_out import distinct, shuffled, split, without_copies
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    describe,
    frozen_copy,
    input_settings,
    listed,
    open_images,
    open_model,
)
from stockade.commands.substitutes import open_substitute
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import InputError, require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline
from stockade.core.ranks import require_one_process
from stockade.core.statistics import wilson_interval
from stockade.extraction.costs import Costs
from stockade.extraction.oracle import Oracle, remembered
from stockade.extraction.transfer import Extraction, Heist
from stockade.files.folder import save_model
from stockade.files.remote import Remote, is_url
from stockade.reports.theft import StealReport

_USUAL_BUDGET, _HELD_OUT, _HONEST, _FEWEST = 4000, 2000, 1000, 8


def steal(
    model: ModelName,
    data: object,
    *,
    method: str | Extraction | None = None,
    queries: int | Sequence[int] | None = None,
    substitute: ModelName | None = None,
    substitute_weights: str | Path | None = None,
    test_data: object = None,
    api_key: str | None = None,
    minutes: float | None = None,
    memo: dict[object, Any] | None = None,
    outputs: OutputKind | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> StealReport:
    """How good a copy does a query budget buy? The stronger attacker's copy is `report.model`.

    Args:
        model: The victim, with any guards; or the URL of your own `stockade serve`.
        data: The attacker's pool. Labels are used only to score the copy.
        method: An extraction attack, by id or as an object. The default is "auto-steal".
        queries: The budget, by default up to 4,000. The curve has its half, quarter and eighth; or give each point.
        substitute: A built-in architecture, or a pretrained model. By default "small-cnn".
        test_data: Images to score the copy on, which are never queried. By default a fifth of the data, up to 2,000.
        api_key: For a URL. By default the environment's STOCKADE_API_KEY.
        minutes: No larger budget is begun after this long.
        memo: A dict for several calls to share, so that each answer and each frozen feature is computed once.
    """
    started, attack = time.perf_counter(), catalogue.resolve(method or "auto-steal", "extraction", Extraction)
    deadline, wanted = Deadline.after(minutes), check_queries(queries)
    require_one_process("steal")
    check_options(naming, Naming)
    local = [name for name in ("weights", "mean", "std", "logits") if naming.get(name) is not None]
    local += ["outputs"] * (outputs is not None)
    require(not (is_url(model) and local), f"The server runs the model, so leave out --{', --'.join(local)}.")
    StealReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        opened = None if is_url(model) else open_model(model, naming)
        victim: Any = Remote(str(model), api_key) if opened is None else frozen_copy(opened, device)
        bare = victim.unguarded() if isinstance(victim, Guarded) else victim
        outputs = victim.readout.kind if isinstance(victim, Guarded) else outputs
        counted = victim.classes if opened is None else bare
        if test_data is None:
            images = open_images(data, naming, seed, victim.card, counted)
        else:  # the pool may then be of other things, with classes of its own
            reading: Any = naming | {"classes": None}
            images = open_images(data, reading, seed, replace(victim.card, class_names=None))
        given = None
        if test_data is not None:
            reading = {key: naming.get(key) for key in ("classes", "size")}
            given = open_images(test_data, reading, seed, victim.card, counted)
        pool, test, notes = _divided(images, given, wanted, seed)
        budgets = _budgets(wanted, len(pool))

        truth = _oracle(bare, outputs, device, memo).about(test)
        thief = open_substitute(substitute or "small-cnn", substitute_weights, attack, test, truth.shape[1], device)
        thief = replace(thief, memo=memo)
        thief.start.card = replace(thief.start.card, class_names=test.class_names or victim.card.class_names)
        oracle = _oracle(victim, outputs, device, memo, getattr(attack, "most_queries", max)(budgets))
        inputs, curve, best = thief.read(test, exact=True), list[dict[str, Any]](), None
        for copy in attack.copies(Heist(oracle, pool, _in_time(budgets, deadline), thief, seed)):
            point: dict[str, Any] = {"queries": copy.queries, "attacker": copy.attacker}
            curve.append(point := point | _scores(thief.labels(copy.part, inputs), truth, test.labels))
            if best is None or _rank(point) > _rank(best[0]):
                best = point, copy.part
        if best is None:
            raise InputError(f"{catalogue.id_of(attack)}.copies gave no copy.")
        costs = Costs.of(victim, test[:_HONEST], device) if isinstance(victim, Guarded) else None

    point, doubts = best[0], []
    if point["queries"] < budgets[-1]:
        doubts.append(f"Time ran out after {point['queries']:,} of the {budgets[-1]:,} queries. More may steal more.")
    if given is None:
        notes = [*images.notes, *notes]
    else:
        notes = [*(f"The pool, whose labels are unused: {note}" for note in images.notes), *given.notes, *notes]
    if test.labels is None:
        notes.append("The held-out images have no labels, so the copy is scored only by its agreement with the model.")
    if opened is None:
        notes.append(
            f"Agreement is with the server's answers, guards included. It was asked {len(test):,} more images."
        )
    elif any(guard.has("watch") for guard in getattr(victim, "guards", ())):
        notes.append("Alarms are raised, and evidence is kept, only under stockade serve. Give its URL to try them.")
    known = _scores(truth.argmax(1).masked_fill(~truth.any(1), -1), truth, test.labels)["accuracy"]
    if known is not None and known <= 1.5 / truth.shape[1]:
        doubts.append("The model itself is near chance on the held-out images. Check them, and --mean and --std.")
    settings = input_settings(model, opened, data, images, naming) | {"test_data": describe(test_data)}
    settings |= {"method": catalogue.spell(attack), "queries": budgets, "seed": seed, "device": str(device)}
    settings |= {"substitute": describe(substitute or "small-cnn"), "substitute_weights": describe(substitute_weights)}
    settings |= {"outputs": outputs}
    stolen = thief.whole(best[1]).cpu()
    stolen.card = replace(stolen.card, history={"command": "steal", "method": settings["method"]})
    report = StealReport.of(
        **point,
        curve=curve,
        images=len(test),
        victim_accuracy=known,
        queries_sent=oracle.queries,
        honest=costs.figures() if costs else None,
        costs=costs,
        model=stolen.requires_grad_(),
        save_model=save_model,
        settings=settings,
        notes=[*victim.card.notes, *notes],
        warnings=doubts,
    )
    return report.conclude(started, out, force)


def check_queries(queries: object) -> list[int]:
    counts = listed(queries)
    require(
        all(isinstance(count, Integral) and int(count) >= _FEWEST for count in counts),
        f"queries takes whole numbers of at least {_FEWEST}, not {queries}.",
    )
    return sorted(set(map(int, counts)))


def _divided(images: Images, test: Images | None, wanted: list[int], seed: int) -> tuple[Images, Images, list[str]]:
    """The pool in random order, the images to score on, and notes."""
    pool = distinct(images)
    notes = [f"{len(images) - len(pool):,} repeated images were left out of the pool."] * (len(pool) < len(images))
    if test is None:
        require(len(pool) >= 5 * _FEWEST, f"steal needs at least {5 * _FEWEST} different images, not {len(pool)}.")
        spare = max(len(pool) - max(wanted, default=0), len(pool) // 20, _FEWEST)
        pool, test = split(pool, min(len(pool) // 5, _HELD_OUT, spare), seed)
    else:
        require(pool.shape == test.shape, "--test-data must have the shape of --data. Give --size.")
        pool, more, overlap = without_copies(pool, test, "pool's", most=0.9)
        require(not overlap, "Nearly all of --data is in --test-data too. Give other images, or leave it out.")
        notes += more
    return shuffled(pool, seed), test, notes


def _budgets(wanted: list[int], available: int) -> list[int]:
    largest = max(wanted, default=max(min(available, _USUAL_BUDGET), _FEWEST))
    require(
        largest <= available,
        f"{largest:,} queries need as many images, and the pool has {available:,} besides the held-out ones. "
        "Give more, or lower --queries.",
    )
    return wanted if len(wanted) > 1 else [*(largest // n for n in (8, 4, 2) if largest // n >= 4 * _FEWEST), largest]


def _oracle(
    model: Any,
    outputs: OutputKind | None,
    device: torch.device,
    memo: dict[object, Any] | None,
    budget: int | None = None,
) -> Oracle:
    oracle = Oracle.of(model, device, budget, outputs)
    if memo is not None and isinstance(model, Model):
        name = model.digest(), model.card.mean, model.card.std, model.card.logits, outputs
        oracle.answer = remembered(oracle.answer, memo.setdefault(name, {}))
    return oracle


def _in_time(budgets: list[int], deadline: Deadline) -> Iterator[int]:
    return (budget for budget in budgets if budget == budgets[0] or not deadline.passed)


def _scores(predicted: torch.Tensor, truth: torch.Tensor, labels: torch.Tensor | None) -> dict[str, Any]:
    """Agreement is on the images that the victim answered."""
    answered = truth.any(1)
    require(answered.any(), "The model rejected every held-out image. Give images like those that it was made for.")
    scores: dict[str, Any] = {"accuracy": None, "accuracy_interval": None}
    hits = {"agreement": (predicted == truth.argmax(1))[answered]} | (
        {} if labels is None else {"accuracy": predicted == labels}
    )
    for name, right in hits.items():
        count = int(right.sum())
        scores |= {name: count / len(right), f"{name}_interval": wilson_interval(count, len(right))}
    return scores


def _rank(point: dict[str, Any]) -> tuple[int, float, float]:
    return point["queries"], point["accuracy"] or 0, point["agreement"]
