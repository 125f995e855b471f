"""`serve` under 32 clients beside the same tuned model in process, and the monitors on real streams of queries."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from common import best, print_row, reference, timed
from torch import Tensor

import stockade
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.extraction.oracle import answering
from stockade.files.remote import Remote

CLIENTS, BATCH, CPU = 32, 32, torch.device("cpu")


@contextmanager
def served(*options: object) -> Iterator[Remote]:
    command = [sys.executable, "-m", "stockade", "serve", "--port", "0", "--device", "cpu", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield Remote(server.stdout.readline().split()[-1])
        finally:
            server.terminate()


def under_load(remote: Remote, pixels: Tensor, labels: Tensor, seconds: float) -> tuple[float, int]:
    """Images a second, and the requests that failed or got other labels than in process."""
    parts, end = list(zip(pixels.split(BATCH), labels.split(BATCH), strict=True)), time.perf_counter() + seconds

    def client(number: int) -> list[bool]:
        outcomes = []
        while time.perf_counter() < end:
            images, expected = parts[(number + CLIENTS * len(outcomes)) % len(parts)]
            try:
                outcomes.append(torch.equal(remote.probabilities(images).argmax(1), expected))
            except stockade.InputError:
                outcomes.append(False)
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes, taken = timed(lambda: [one for some in pool.map(client, range(CLIENTS)) for one in some])
    return sum(outcomes) * BATCH / taken, outcomes.count(False)


def speed(name: str, model: Model, options: list[object], pixels: Tensor, seconds: float) -> None:
    answer = answering(model, Images.of(pixels[:16], None), CPU)
    rate = max(size / best(partial(answer, pixels[:size])) for size in (32, 64, 256))
    alone = statistics.median(timed(answer, one)[1] for one in pixels[:100].split(1))
    with served(*options) as remote:
        for kind, images in (("UINT8", pixels), ("FP32", pixels * 0.999)):  # off the grid, so it is sent as floats
            reached, errors = under_load(remote, images, answer(images)[0].argmax(1), seconds)
            waits = torch.tensor([timed(remote.probabilities, one)[1] for one in images[:200].split(1)]) * 1000
            cells = [name, kind, errors, reached, rate, f"{reached / rate:.0%}"]
            print_row([*cells, waits.median().item(), waits.quantile(0.99).item(), alone * 1000])


def thief_pgd(nets: SimpleNamespace, pixels: Tensor) -> Tensor:
    """The images, then their PGD examples on another network, which stands for the thief's substitute."""
    substitute, points = nets.load("cifar10_robust_cnn"), pixels.clone()
    labels = substitute(pixels).argmax(1)
    for _ in range(10):
        loss = torch.nn.functional.cross_entropy(substitute(points.requires_grad_()), labels)
        stepped = points.detach() + 2 / 255 * torch.autograd.grad(loss, points)[0].sign()
        points = stepped.clamp(pixels - 8 / 255, pixels + 8 / 255).clamp(0, 1)
    return torch.cat([pixels, points])


def monitors(nets: SimpleNamespace, guarded: Model, pixels: Tensor) -> None:
    answer, attacked = answering(guarded, Images.of(pixels[:16], None), CPU), thief_pgd(nets, pixels[:2000])
    labels, attacked_labels = answer(pixels)[0].argmax(1), answer(attacked[2000:])[0].argmax(1)
    noise = torch.rand(2000, *pixels.shape[1:])

    def pgd(first: slice, then: slice) -> tuple[Tensor, Tensor]:
        return torch.cat([pixels[first], attacked[2000:][then]]), torch.cat([labels[first], attacked_labels[then]])

    streams = {
        "Honest, 500": list(zip(pixels.split(500), labels.split(500), strict=True)),
        "Honest, 2,000": list(zip(pixels.split(2000), labels.split(2000), strict=True)),
        f"Honest, {len(pixels):,}": [(pixels, labels)],
        "Uniform noise, 2,000": [(noise, answer(noise)[0].argmax(1))],
        "250 images, then PGD from them": [pgd(*[slice(at, at + 250)] * 2) for at in range(0, 2000, 250)],
        "1,000 images, then PGD from them": [pgd(*[slice(at, at + 1000)] * 2) for at in (0, 1000)],
        "1,000 images, then PGD from others": [
            pgd(slice(1000), slice(1000, 2000)),
            pgd(slice(1000, 2000), slice(1000)),
        ],
    }
    guards, costs = guarded.guards[:2], {}
    print_row(["Queries", *(f"{one.record['id']}: alarmed (at query)" for one in guards)], header=True)
    for name, clients in streams.items():
        cells = [name]
        for guard in guards:
            firsts = []
            for images, given in clients:
                watcher, start = guard.method.watch(guard.state, 10), time.perf_counter()
                requests = zip(images.split(BATCH), given.split(BATCH), strict=True)
                alarms = [alarm for request in requests for alarm in watcher.see("one", *request)]
                firsts += [alarm.figures["queries"] for alarm in alarms[:1]]
                if images is pixels:
                    costs[guard] = (time.perf_counter() - start) / len(images)
            cells.append(
                f"{len(firsts)} of {len(clients)}" + (f" ({statistics.median(firsts):,.0f})" if firsts else "")
            )
        print_row(cells)
    print_row(["Microseconds a query", *(costs[guard] * 1e6 for guard in guards)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--seconds", type=float, default=5, help="of load, for each row")
    options = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    torch.manual_seed(0)
    nets, factory = reference(options.assets), f"{options.assets}/reference/nets.py:resnet20"
    pixels = nets.images("cifar10_test", 10_000)[0]
    weights = options.assets / "reference" / "models" / "cifar10_resnet20.safetensors"
    mean, std = "0.485,0.456,0.406", "0.229,0.224,0.225"
    bare = stockade.load(factory, weights=weights, mean=mean, std=std)
    with tempfile.TemporaryDirectory() as scratch:
        out, methods = Path(scratch, "guarded"), ["prada", "extraction-warning", "dawn"]
        own = nets.images("cifar10_train_20k", 6000)
        report = stockade.guard(bare, own, method=methods, audited=0, device="cpu", out=out)
        print(*(note for note in report.notes if note.startswith(tuple(methods))), sep="\n")
        print(f"Fitted in {report.seconds:.0f} s. Threads: {torch.get_num_threads()}.\n")
        header = ["Guards", "Tensors", "Errors", "Images/s", "In process", "Share"]
        print_row([*header, "One image, ms", "99th percentile", "In process, ms"], header=True)
        plain = ["--model", factory, "--weights", weights, "--mean", mean, "--std", std, "--size", 32]
        speed("None", bare, plain, pixels[:2048], options.seconds)
        folder = ["--model", factory, "--weights", out / "model", "--state", Path(scratch, "state")]
        speed(", ".join(methods), report.model, folder, pixels[:2048], options.seconds)
    print()
    monitors(nets, report.model, pixels)


if __name__ == "__main__":
    main()
