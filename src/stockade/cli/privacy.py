"""The commands about privacy and federated training."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import stockade
from stockade.cli.app import app, conclude
from stockade.cli.options import (
    DataOptions,
    FederationOptions,
    ModelOptions,
    RunOptions,
    keywords,
)


@app.command(sort_key=4.85)
def leak(
    *,
    model: str,
    data: Path,
    test_data: Path | None = None,
    method: str | None = None,
    start: str | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """How much does the model give away about its training images?

    Args:
        model: As for audit.
        data: The images that it learned from.
        test_data: Others from the same source. By default those that train held out.
        method: loss-membership (the default); lira or canary-audit, which train again; or file.py:Class.
        start: For those two: the model that this one was fine-tuned from.
    """
    options = keywords(naming, reading, run)
    return conclude(stockade.leak(model, data, test_data=test_data, method=method, start=start, **options), run)


@app.command(sort_key=4.9)
def federate(
    *,
    data: Path,
    model: str | None = None,
    method: str | None = None,
    addons: Annotated[tuple[str, ...], Parameter(name="--with")] = (),
    attack: str | None = None,
    test_data: Path | None = None,
    federation: FederationOptions | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Simulate training across clients, some of them hostile.

    Args:
        data: As for audit. It is divided among the clients.
        model: A built-in architecture, or any model to go on with. By default small-cnn.
        method: An aggregator from `stockade methods`, as in krum:multi=true, or file.py:Class.
        addons: baffle, to let clients vote on each new model.
        attack: sybil-backdoor or model-replacement. Without one, all clients are honest.
        test_data: Images to measure each round on. By default a tenth of the data.
    """
    options = keywords(federation, naming, reading, run)
    options.update(addons=addons, attack=attack, test_data=test_data)
    return conclude(stockade.federate(model, data, method=method, **options), run)
