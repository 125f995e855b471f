"""APMSA on the CIFAR-10 test set: labels kept, and speed against the same algorithm, one query at a time in float32."""

import argparse
from pathlib import Path

import torch
from common import print_row, reference, timed

import stockade
from stockade.extraction.apmsa import Apmsa
from stockade.reports.charts import answers_figure


def one_at_a_time(model, image, method):
    """Plain PyTorch, with the same stopping rule."""
    with torch.no_grad():
        clean = model(image).softmax(1)
    label, rival = clean.topk(2).indices.T
    point = image.clone().requires_grad_()
    optimiser, best, inside = torch.optim.Adam([point], method.rate), (torch.inf, clean), image

    def look(at):
        nonlocal best
        logits = model(at)
        loss, top = method.loss(logits, label, rival, clean), logits.topk(2)
        valid = top.indices[0, 0] == label and top.values[0, 0] - top.values[0, 1] >= 1e-3
        if valid and loss.item() < best[0]:
            best = loss.item(), logits.detach().softmax(1)
        return valid, loss

    for _ in range(method.steps + 1):
        valid, loss = look(point)
        if not valid:
            beyond = point.detach()
            with torch.no_grad():
                for _ in range(method.bisections):
                    middle = (inside + beyond) / 2
                    inside, beyond = (middle, beyond) if look(middle)[0] else (inside, middle)
            break
        inside = point.detach().clone()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        point.data.clamp_(0, 1)
    return best[1]


def median_gap(answers):
    return -answers.topk(2).values.diff().median().item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("assets", type=Path)
parser.add_argument("--models", nargs="+", default=["cifar10_resnet20"])
parser.add_argument("--images", type=int, default=10_000)
parser.add_argument("--device", default="cpu")
parser.add_argument("--picture", type=Path, help="where to save the t-SNE of the answers")
options = parser.parse_args()
nets = reference(options.assets)
pixels, labels = (part.to(options.device) for part in nets.images("cifar10_test", options.images))

print_row(
    [
        "Model",
        "Images",
        "Labels kept",
        "Median gap",
        "Plain gap",
        "ms",
        "Plain ms",
        "Times faster",
        "Alone: ms",
        "Alone: L1",
    ],
    True,
)
for name in options.models:
    model = nets.load(name).to(options.device).requires_grad_(False)
    guarded = stockade.guard(model, (pixels[:40], labels[:40]), method="apmsa").model.to(options.device)
    guarded(pixels[:64])
    answers, seconds = timed(lambda: torch.cat([guarded.probabilities(part).cpu() for part in pixels.split(500)]))  # noqa: B023
    some = pixels[:200].split(1)
    plain, slow = timed(lambda: torch.cat([one_at_a_time(model, one, Apmsa()).cpu() for one in some]))  # noqa: B023
    alone, single = timed(lambda: torch.cat([guarded.probabilities(one).cpu() for one in some]))  # noqa: B023
    bare = torch.cat([model(part).softmax(1).cpu() for part in pixels.split(100)])
    ours, theirs = 1000 * seconds / len(pixels), 1000 * slow / len(some)
    kept, moved = int((answers.argmax(1) == bare.argmax(1)).sum()), (alone - answers[: len(some)]).abs().sum(1).mean()
    gaps = (f"{median_gap(one):.3f}" for one in (answers, plain))
    print_row([name, len(pixels), kept, *gaps, ours, theirs, theirs / ours, 1000 * single / len(some), f"{moved:.4f}"])
    if options.picture:
        answers_figure(bare, answers).figure.savefig(options.picture)
