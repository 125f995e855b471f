"""`serve`."""

import re
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

import stockade
from stockade.commands.inputs import ModelName, Naming, check_options, frozen_copy, open_model
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import import_extra, require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Card, Model
from stockade.core.outputs import OutputKind
from stockade.core.ranks import require_one_process
from stockade.extraction.oracle import answering
from stockade.files.class_names import read_classes
from stockade.serving.addresses import check_address, is_loopback, listen
from stockade.serving.api_keys import ApiKeys
from stockade.serving.batching import Batcher
from stockade.serving.protocol import Signature
from stockade.serving.state import check_watchers, log, watching
lazy from stockade.serving.server import Server


def announce(server: Server) -> None:
    print(f"Serving at {server.url}", flush=True)


def serve(
    model: ModelName,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str = "model",
    api_keys: str | Path | None = None,
    state: str | Path | None = None,
    outputs: OutputKind | None = None,
    ready: Callable[[Server], object] = announce,
    device: str | torch.device | None = None,
    **naming: Unpack[Naming],
) -> None:
    """Answer predictions over HTTP, guards included, until Ctrl-C, SIGTERM or `server.stop()`.

    Args:
        host: The address to listen on. Any but loopback needs `api_keys`.
        port: 0 takes a free one.
        name: The model's name in URLs.
        api_keys: A file with a line `NAME: KEY` for each client.
        state: The folder for alarms and evidence. A model with a monitor or dawn needs one.
        ready: Called once with the server, which has `url` and `stop()`. Answers begin when it returns.
    """
    check_options(naming, Naming)
    require(not naming.get("limit") and not naming.get("first"), "serve reads no data. Leave out limit and first.")
    check_address(host, port, api_keys is not None)
    require(re.fullmatch(r"\w[\w.-]*", name, re.ASCII), f"--name takes letters, digits and . _ - only, not {name!r}.")
    require_one_process("serve")
    keys = None if api_keys is None else ApiKeys.read(api_keys, shortest=8 if is_loopback(host) else 16)
    web, device = import_extra("stockade.serving.server", "serve"), choose_device(device)

    with ExitStack() as held:
        held.enter_context(isolated(secrets.randbits(63), device))  # nobody may know a random model's draws
        opened = open_model(model, naming)
        served = frozen_copy(opened, device)
        guards = list(getattr(served, "guards", ()))
        check_watchers(guards, state)
        probe = _probe(served, naming)
        answer = answering(served, probe, device, outputs)
        classes = answer(probe[:2].pixels(device))[0].shape[1]
        signature = Signature(name, probe.shape, classes, _named(opened.card, naming, classes), stockade.__version__)
        watch = None
        if state is not None:
            watch = held.enter_context(watching(guards, classes, Path(state).expanduser(), opened.digest()))
        for note in opened.card.notes:
            log.warning("Note: %s", note)
        if watch and watch.watchers and keys is None:
            log.warning("Note: Without --api-keys, the guards see all callers as one client.")
        batcher = Batcher(answer, device, signature.most_images, watch)
        web.Server(held.enter_context(listen(host, port)), signature, batcher, keys).run(ready)


def _probe(model: Model, naming: Naming) -> Images:
    """Noise in the shape that is served."""
    card, size = model.card, naming.get("size")
    own = card.framing and card.framing.size
    sides = (size, size) if isinstance(size, int) else tuple(size or own or ())
    require(len(sides) == 2, "The model does not say the size of its images. Give --size, as in --size 224.")
    require(0 < min(sides) <= max(sides) <= 4096, f"--size lies between 1 and 4096, not {size}.")
    require(
        not isinstance(model, Guarded) or own in (None, sides),
        f"The guards were fitted on images of {own}. Leave out --size.",
    )
    first = next((layer for layer in model.network.modules() if isinstance(layer, torch.nn.Conv2d)), None)
    channels = card.channels or (first.in_channels if first else len(card.mean or [0]))
    return Images.of(torch.rand(16, channels, *sides, generator=torch.Generator().manual_seed(0)), None)


def _named(card: Card, naming: Naming, classes: int) -> Card:
    if (given := naming.get("classes")) is None:
        return card if len(card.class_names or ()) == classes else replace(card, class_names=None)
    names = read_classes(given)
    require(len(names) == classes, f"--classes has {len(names)} names, and the model {classes} classes. Give one each.")
    return replace(card, class_names=names)
