"""`demo`: train, audit, harden and give a checkup, on a sample that ships with the package."""

import time
import warnings
from pathlib import Path

import torch

from stockade.commands.auditing import audit
from stockade.commands.checking_up import checkup
from stockade.commands.training import train
from stockade.core.errors import StockadeWarning
from stockade.core.threats import Linf
from stockade.reports.robustness import percent, power
from stockade.reports.training import DemoReport

SAMPLE = Path(__file__).with_name("fashion_mnist")
_CREDIT = "The images are a sample of Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; Zalando Research, MIT licence)."


def demo(
    *,
    epochs: int = 12,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
) -> DemoReport:
    """Train a small model, audit it, harden it and give it a checkup."""
    started = time.perf_counter()
    DemoReport.check_destination(out, force)
    data, test_data = SAMPLE / "train.npz", SAMPLE / "test.npz"
    threats = [Linf(eps) for eps in (0.025, 0.05, 0.1)]

    ordinary = train("small-cnn", data, test_data=test_data, epochs=epochs, seed=seed, device=device)
    before = audit(ordinary.model, test_data, threats, seed=seed, device=device)
    hardened = train(
        ordinary.model,
        data,
        threats[-1],
        method="fast-at",
        test_data=test_data,
        epochs=epochs,
        rate=0.2,
        seed=seed,
        device=device,
    )
    after = audit(hardened.model, test_data, threats, seed=seed, device=device)
    with warnings.catch_warnings(action="ignore", category=StockadeWarning):  # the page shows them
        last = checkup(hardened.model, test_data, threats[-1], train_data=data, seed=seed, device=device)

    report = DemoReport(
        command="demo",
        finding=f"An attacker who may {power(threats[-1])} leaves an ordinary model at most "
        f"{percent(before.robust_accuracy)} right; after hardening, {percent(after.robust_accuracy)}.",
        warnings=hardened.warnings,
        notes=[_CREDIT],
        settings=hardened.settings | {"data": "Fashion-MNIST sample", "test_data": "Fashion-MNIST sample"},
        before=before,
        after=after,
        checkup=last,
        hardening=hardened,
    )
    return report.conclude(started, out, force)
