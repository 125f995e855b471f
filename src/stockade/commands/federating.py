"""`federate`."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.backdoors.planting import Backdoor
from stockade.backdoors.trigger import Aim, Trigger
from stockade.commands.holding_out import hold_out, split
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    class_index,
    describe,
    input_settings,
    listed,
)
from stockade.commands.trainee import open_trainee
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import require
from stockade.core.progress import progress
from stockade.core.ranks import require_one_process
from stockade.federated.attacks import Attack
from stockade.federated.baffle import Baffle
from stockade.federated.roles import Aggregator
from stockade.federated.server import Server
from stockade.federated.simulation import Simulation, shares
from stockade.files.folder import save_model
from stockade.reports.federation import FederationReport
from stockade.training.course import Course
from stockade.training.job import with_logits
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe
from stockade.training.speed import choose_speed

_TESTED, _MOST_VALUES = 2000, 2**30  # the second bounds one round's updates
_LOCAL = Recipe(epochs=1, batch_size=64, rate=0.1, drops=(), weight_decay=0, augment=False)


def federate(
    model: ModelName | None,
    data: object,
    *,
    method: str | Aggregator | None = None,
    addons: Sequence[object] = (),
    attack: str | Attack | None = None,
    attackers: float = 0.2,
    target: int | str = 0,
    clients: int = 20,
    dirichlet: float | None = None,
    fraction: float = 1,
    rounds: int = 30,
    epochs: int | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    test_data: object = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> FederationReport:
    """Simulate training across clients, some of them hostile. The result is `report.model`.

    Args:
        model: A built-in architecture, or any model to go on with. The default is "small-cnn".
        method: An aggregator, by id or as an object. The default is "auto-aggregate".
        addons: "baffle", to let clients vote on each new model.
        attack: What the hostile clients do, by id or as an object. Without one, all are honest.
        attackers: Their share of the clients.
        target: The class that their trigger leads to, by index or name.
        dirichlet: Divide each class unevenly, by a Dirichlet draw with this alpha. By default the split is even.
        fraction: The share of the clients that is drawn for each round.
        epochs, batch_size, rate: Of a client's training in one round.
        test_data: Images to measure each round on. By default a tenth of `data` is held out, up to 2,000.
    """
    started, aggregator = time.perf_counter(), catalogue.resolve(method or "auto-aggregate", "aggregator", Aggregator)
    gates = [catalogue.resolve(addon, "round-gate", Baffle) for addon in listed(addons)]
    hostile = None if attack is None else catalogue.resolve(attack, "client-attack", Attack)
    given: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "rate": rate}
    recipe = replace(_LOCAL, **{name: value for name, value in given.items() if value is not None})
    require(clients >= 1 and rounds >= 1, "There must be at least one client and one round.")
    require(0 < fraction <= 1 and 0 < attackers < 1, "fraction and attackers are shares. For 20%, write 0.2.")
    require(dirichlet is None or 0 < dirichlet < math.inf, f"dirichlet must be above 0, not {dirichlet}.")
    require(len(gates) <= 1, "baffle is given twice. Keep one.")
    require(not gates or gates[0].quorum <= clients, "baffle's quorum is more than the clients. Lower quorum=.")
    taking_part, fewest = max(round(fraction * clients), 1), getattr(aggregator, "fewest", 1)
    require(taking_part >= fewest, f"{catalogue.id_of(aggregator)} needs {fewest} clients in each round.")
    require_one_process("federate")
    check_options(naming, Naming)
    FederationReport.check_destination(out, force)
    seed, device, name = check_seed(seed), choose_device(device), "small-cnn" if model is None else model

    with isolated(seed, device):
        trainee = open_trainee(name, data, naming, seed, device)
        network, settings = trainee.model, input_settings(name, trainee.model, data, trainee.images, naming)
        size = sum(value.numel() for value in network.state_dict().values())
        require(
            size * taking_part <= _MOST_VALUES, f"At most {_MOST_VALUES // size} clients of this model fit a round."
        )
        images, tested, notes, doubts = hold_out(trainee, test_data, seed, _TESTED)
        own = images[:0]
        if hasattr(aggregator, "rehearse"):
            images, own = split(images, max(len(images) // 10, 4), seed + 1)
            notes.append(f"The server kept {len(own):,} images, to learn what honest updates look like.")
        logits = with_logits(network, images[:8].pixels(device))
        recipe = replace(recipe, rate=recipe.rate / (10 if trainee.pretrained and rate is None else 1))
        speed = choose_speed(logits, images[: recipe.batch_size].pixels(device), exact=True)
        plain: dict[str, Any] = {"objective": Standard(), "recipe": recipe, "speed": speed, "device": device}
        simulation = Simulation(
            model=logits,
            server=Server(logits.state_dict(), aggregator, *gates),
            clients=shares(images, clients, dirichlet, seed),
            course=Course(images=images, classes=trainee.classes, seed=seed, **plain),
            tested=tested,
            rounds=rounds,
            taking_part=taking_part,
        )
        if own:
            simulation.server.rehearse(simulation.rehearsal(own))
        if hostile:
            simulation = _under_attack(simulation, hostile, attackers, target, seed)
        with progress("Federated rounds", rounds) as show:
            for record in simulation.run():
                show(record["round"], f"accuracy {record['accuracy']:.1%}")

    how = {"aggregator": catalogue.spell(aggregator), "attack": hostile and catalogue.spell(hostile), "seed": seed}
    network.card = replace(network.card, history={"federated": how, "data": settings["data_sha256"]}, notes=())
    settings |= how | {"addons": list(map(catalogue.spell, gates)), "attackers": attackers, "target": target}
    settings |= {"clients": clients, "dirichlet": dirichlet, "fraction": fraction, "rounds": rounds}
    settings |= {"recipe": asdict(recipe), "test_data": describe(test_data), "device": str(device)}
    notes = [*trainee.notes, *trainee.images.notes, *notes]
    report = FederationReport.of(simulation, model=network.cpu(), save_model=save_model, settings=settings, notes=notes)
    report.warnings += doubts
    return report.conclude(started, out, force)


def _under_attack(simulation: Simulation, attack: Attack, share: float, target: int | str, seed: int) -> Simulation:
    images, classes, count = simulation.course.images, simulation.course.classes, len(simulation.clients)
    aim, draws = Aim(class_index(target, images.class_names, classes), attack.source), torch.Generator()
    require(
        aim.source in (None, *range(classes)) and aim.source != aim.target, "source must be another of the classes."
    )
    draws.manual_seed(seed % 2**63)
    attackers = sorted(torch.randperm(count, generator=draws)[: max(round(share * count), 1)].tolist())
    trigger = Trigger()
    if attack.trigger != "none":
        trigger = catalogue.resolve(attack.trigger, "backdoor", Backdoor).trigger(images.shape, draws)
    return replace(simulation, attack=attack, attackers=attackers, trigger=trigger, aim=aim)
