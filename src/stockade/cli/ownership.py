"""The commands that mark a model, and recognise a copy of it."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import stockade
from stockade.cli.app import app, conclude
from stockade.cli.options import DataOptions, ModelOptions, RunOptions, keywords, one_threat
from stockade.core.errors import require


@app.command(sort_key=4.96)
def mark(
    *,
    model: str,
    data: Path,
    method: str | None = None,
    owner: str = "",
    test_data: Path | None = None,
    eps: str | None = None,
    norm: str = "linf",
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Mark a copy of a trained model, and write its key.

    Args:
        model: As for audit.
        data: Images like those that it learned from, labelled or not.
        method: A watermark or fingerprint from `stockade methods`, dawn, or file.py:Class. By default auto-mark.
        owner: Your name, for the commitment.
        test_data: Images to report accuracy on. By default a tenth of --data.
        eps: The budget that the model is robust at, and should stay so. By default that which train recorded.
        norm: linf or l2.
    """
    require(run and run.out, "mark needs --out, or the marked model and its key would be lost.")
    threat, options = None if eps is None else one_threat(norm, eps), keywords(naming, reading, run)
    return conclude(stockade.mark(model, data, threat, method=method, owner=owner, test_data=test_data, **options), run)


@app.command(sort_key=4.97)
def verify(
    *,
    model: str,
    key: Path,
    data: Path | None = None,
    references: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    after: str | None = None,
    commitment: str | None = None,
    state: Path | None = None,
    method: str | None = None,
    test_data: Path | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Is this model a copy of yours?

    Args:
        model: As for audit, or the URL of a server. Put any API key in the environment variable STOCKADE_API_KEY.
        key: The key.safetensors that mark wrote, or a model folder that is guarded with dawn.
        data: Images to report accuracy on. With --after they are the thief's.
        references: Independent model folders for the same task. Fingerprints need them for a p-value.
        after: A removal to try on a copy first, as in removal-prune:share=0.7.
        commitment: The one that was published, or its file. The key must match it.
        state: For dawn: the server's state folder.
        method: Only for a mark of your own: file.py:Class.
        test_data: With --after: images to report accuracy on. By default a fifth of --data.
    """
    options = keywords(naming, reading, run)
    options |= {"references": references, "after": after, "commitment": commitment}
    return conclude(
        stockade.verify(model, data, key=key, state=state, method=method, test_data=test_data, **options), run
    )
