"""The command that serves a model."""

from pathlib import Path

import stockade
from stockade.cli.app import app
from stockade.cli.options import DataOptions, ModelOptions, Outputs, keywords


@app.command(sort_key=4.99)
def serve(
    *,
    model: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str = "model",
    api_keys: Path | None = None,
    state: Path | None = None,
    size: str | None = None,
    classes: Path | None = None,
    outputs: Outputs | None = None,
    device: str | None = None,
    naming: ModelOptions | None = None,
) -> None:
    """Answer predictions over HTTP, guards included, by the Open Inference Protocol.

    Args:
        model: As for audit.
        host: The address to listen on. Any but loopback needs --api-keys.
        port: 0 takes a free one. The URL is printed when the server is ready.
        name: The model's name in URLs.
        api_keys: A file with a line NAME: KEY for each client.
        state: The folder for alarms and evidence. A model with a monitor or dawn needs one.
        size: Of the images, where the model does not say it: 224, or HEIGHTxWIDTH.
        classes: A file of class names, one a line, in the model's order.
        outputs: What the model returns, in place of the guess.
        device: cpu, cuda or cuda:N. By default a GPU, if there is one.
    """
    options = keywords(naming, DataOptions(size=size, classes=classes))
    options.update(outputs=outputs)
    stockade.serve(model, host=host, port=port, name=name, api_keys=api_keys, state=state, device=device, **options)
