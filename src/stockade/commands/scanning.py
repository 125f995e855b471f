"""`scan`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

from stockade.backdoors.finding import FEWEST_REFERENCES, LEVEL, Finding, Scanner, against
from stockade.commands.inputs import (
    HEADLESS,
    ModelName,
    Naming,
    check_options,
    check_seed,
    describe,
    frozen_copy,
    listed,
)
from stockade.commands.suspects import OUT_OF_TIME, Opened, as_suspect, choose_method, examined, open_suspect
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated, reseed
from stockade.core.errors import require
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline
from stockade.files.models import load
from stockade.reports.backdoors import ScanReport


def scan(
    model: ModelName,
    data: object = None,
    *,
    method: str | Scanner | None = None,
    encoder: bool = False,
    references: Sequence[ModelName] = (),
    fail_on_backdoor: bool = False,
    minutes: float | None = None,
    outputs: OutputKind | None = None,
    tune: bool = True,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> ScanReport:
    """Look for a backdoor in a model, knowing neither its trigger nor its target.

    Args:
        data: Clean images, labelled or not. At most 2,500 are used.
        method: A scanner, by id or as an object. The default is "auto-scan", or "mm-bd" without data.
        encoder: Scan the model's features, by default with "encoder-scan". A saved encoder or its method implies it.
        references: At least 19 known clean models for the same task. The verdict then comes from the rank among them.
        fail_on_backdoor: Make `passed` false unless the verdict is clean.
        minutes: A limit on the search. The default scan takes fewer rounds, or drops some of many classes, to fit it.
    """
    started, deadline, others = time.perf_counter(), Deadline.after(minutes), listed(references)
    default = "mm-bd" if data is None else "auto-scan"
    scanner, encoder = choose_method(method, "scanner", Scanner, model, naming, encoder, default)
    require(
        data is not None or not getattr(scanner, "needs_data", True),
        f"{catalogue.id_of(scanner)} needs clean images. Give --data."
        + " Or use mm-bd, df-tnd or deep-inspect." * (not encoder),
    )
    require(
        not 0 < len(others) < FEWEST_REFERENCES,
        f"A false-alarm rate of {LEVEL:.0%} takes at least {FEWEST_REFERENCES} references, not {len(others)}.",
    )
    check_options(naming, Naming)
    ScanReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        opened = open_suspect(model, data, naming, seed, device, outputs, tune, encoder=encoder)
        clean = [load(name, fresh_for=HEADLESS if encoder else None) for name in others]
        suspect = as_suspect(opened, deadline)
        reseed(seed, device)
        found = examined(scanner, suspect)
        peers = []
        for one in clean:
            peer = as_suspect(opened, deadline, model=frozen_copy(one, device))
            reseed(seed, device)
            peers.append(examined(scanner, replace(peer, shared=suspect.shared)))
        if clean:
            found = OUT_OF_TIME if any(one is OUT_OF_TIME for one in peers) else against(found, peers)

    settings = {"method": catalogue.spell(scanner), "references": list(map(describe, others)), "minutes": minutes}
    report = scan_report(found, opened, suspect.pixels[0] if suspect.images else None)
    report.settings, report.notes = opened.settings | settings, opened.notes + suspect.notes
    report.passed = report.verdict == "clean" if fail_on_backdoor else None
    return report.conclude(started, out, force)


def scan_report(found: Finding, opened: Opened, example: torch.Tensor | None) -> ScanReport:
    if opened.doubts:
        reason = "The model and the images do not seem to belong together."
        found = replace(found, verdict="inconclusive", reason=reason)
    report = ScanReport.of(found, opened.images, example)
    report.warnings = [*opened.doubts, *report.warnings]
    return report
