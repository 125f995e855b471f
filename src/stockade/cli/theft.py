"""The command that tries to copy a model."""

import re
from pathlib import Path

import stockade
from stockade.cli.app import app, conclude
from stockade.cli.options import DataOptions, ModelOptions, Outputs, RunOptions, keywords
from stockade.core.errors import require


@app.command(sort_key=4.91)
def steal(
    *,
    model: str,
    data: Path,
    method: str | None = None,
    queries: str | None = None,
    substitute: str | None = None,
    substitute_weights: Path | None = None,
    test_data: Path | None = None,
    api_key: str | None = None,
    minutes: float | None = None,
    outputs: Outputs | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """How good a copy does a query budget buy?

    Args:
        model: As for audit, or the URL of your own stockade serve.
        data: The attacker's pool of images, labelled or not.
        method: auto-steal (the default), transfer-extraction:queries=pgd and the like, or file.py:Class.
        queries: The budget, by default up to 4000. Several, with commas, are the points of the curve.
        substitute: A built-in architecture, or a pretrained model such as timm/resnet18.a1_in1k. By default small-cnn.
        substitute_weights: As --weights, for the substitute.
        test_data: Images to score the copy on. By default a fifth of the data, up to 2,000.
        api_key: For a URL. The variable STOCKADE_API_KEY keeps it out of the shell's history.
        minutes: No larger budget is begun after this long.
        outputs: What the model returns, in place of the guess.
    """
    require(
        queries is None or re.fullmatch(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*", queries),
        f"Write --queries as 4000, or as 500,1000,2000 for a curve, not {queries!r}.",
    )
    options = keywords(naming, reading, run)
    options.update(substitute=substitute, substitute_weights=substitute_weights, test_data=test_data, api_key=api_key)
    options.update(outputs=outputs)
    budgets = None if queries is None else list(map(int, queries.split(",")))
    return conclude(stockade.steal(model, data, method=method, queries=budgets, minutes=minutes, **options), run)
