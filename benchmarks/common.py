"""What the benchmarks share: the reference models, clocks, fresh processes and tables."""

import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.user_code import load_attribute


def reference(assets: Path) -> SimpleNamespace:
    """`load(name)` and `images(name, count)` for the assets folder that benchmarks/README.md describes."""
    file = assets / "reference" / "nets.py"
    return SimpleNamespace(load=load_attribute(file, "load"), images=load_attribute(file, "images"))


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(*arguments, **options)
    return result, time.perf_counter() - start


def best(work: Callable[[], object]) -> float:
    """The seconds of the fastest of the calls that fit in one."""
    timings = [timed(work)[1]]
    while sum(timings) < 1 and len(timings) < 30:
        timings.append(timed(work)[1])
    return min(timings)


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that nothing is warm from an earlier case, and peak memory is this case's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


@torch.no_grad()
def correct(model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in pixels.split(64)]) == labels


def autoattack(model: nn.Module, pixels: Tensor, labels: Tensor, threat: Any, seed: int = 0, only: str = "") -> Tensor:
    """pyautoattack's examples, with its default settings; `only` picks one member of the ensemble."""
    from pyautoattack import AutoAttack

    peer = AutoAttack(model, norm=type(threat).__name__, eps=threat.eps, seed=seed, device=pixels.device)
    if only:
        peer.attacks_to_run = [only]
    return peer.run_standard_evaluation(pixels, labels)[0]


def print_row(cells: Iterable[object], header: bool = False) -> None:
    texts = [f"{cell:,.{2 if cell < 10 else 0}f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)
    if header:
        print("| --- " * len(texts) + "|")
