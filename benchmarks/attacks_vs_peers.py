"""Each named attack beside the same attack in ART, Foolbox and pyautoattack, at equal settings.

Every side is timed from clean images to a count of those still right, so the peers' times include the two forward
passes that the count needs. Ours includes tuning and the judge.
"""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import foolbox
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from common import autoattack, correct, print_row, reference, timed
from torch import Tensor, nn

import stockade
from stockade import L0, L2, Linf

Peer = Callable[[nn.Module, Tensor, Tensor, Any], Tensor]
EPS = 8 / 255


def art(kind: type, **options: Any) -> Peer:
    def run(model: nn.Module, pixels: Tensor, labels: Tensor, threat: Any) -> Tensor:
        wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), pixels.shape[1:], 10, clip_values=(0, 1))
        given = None if kind is evasion.SaliencyMapMethod else labels.numpy()  # it would read labels as targets
        return torch.from_numpy(kind(wrapped, **options).generate(pixels.numpy(), given)).float()

    return run


def fool(attack: Any) -> Peer:
    def run(model: nn.Module, pixels: Tensor, labels: Tensor, threat: Any) -> Tensor:
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
        options = {"epsilon": threat.eps} if threat.bounded else {}
        batches = zip(pixels.split(32), labels.split(32), strict=True)  # its fastest batch size here
        return torch.cat([attack.run(wrapped, *batch, **options) for batch in batches])

    return run


def member(name: str) -> Peer:
    return lambda model, pixels, labels, threat: autoattack(model, pixels, labels, threat, only=name)


# method, model, images, threat, peers
ROBUST, SMALL, QUIET = "cifar10_robust_resnet20", "cifar10_robust_cnn", {"verbose": False, "batch_size": 32}
STEPS = {"eps": EPS, "eps_step": EPS / 4, "max_iter": 20, **QUIET}
CASES: list[tuple[str, str, int, Any, dict[str, Peer]]] = [
    ("fgsm", ROBUST, 1000, Linf(EPS), {
        "ART": art(evasion.FastGradientMethod, eps=EPS, batch_size=32),
        "Foolbox": fool(foolbox.attacks.FGSM()),
    }),
    ("bim:steps=20,step_size=2/255", ROBUST, 256, Linf(EPS), {
        "ART": art(evasion.BasicIterativeMethod, **STEPS),
        "Foolbox": fool(foolbox.attacks.LinfBasicIterativeAttack(abs_stepsize=EPS / 4, steps=20)),
    }),
    ("mi-fgsm:steps=20,step_size=2/255", ROBUST, 256, Linf(EPS), {
        "ART": art(evasion.MomentumIterativeMethod, **STEPS),
    }),
    ("pgd", ROBUST, 256, Linf(EPS), {
        "ART": art(evasion.ProjectedGradientDescent, num_random_init=1, **STEPS),
        "Foolbox": fool(foolbox.attacks.LinfPGD(abs_stepsize=EPS / 4, steps=20)),
    }),
    ("apgd", ROBUST, 128, Linf(EPS), {"pyautoattack": member("apgd-ce")}),
    ("fab:targets=9", SMALL, 100, Linf(4 / 255), {"pyautoattack": member("fab-t")}),
    ("square:rescale=false", SMALL, 100, Linf(4 / 255), {"pyautoattack": member("square")}),
    ("deepfool", ROBUST, 64, L2(), {
        "ART": art(evasion.DeepFool, max_iter=50, epsilon=0.02, **QUIET),
        "Foolbox": fool(foolbox.attacks.L2DeepFoolAttack()),
    }),
    ("carlini-wagner:steps=200,rounds=6", SMALL, 100, L2(), {
        "Foolbox": fool(foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=6, steps=200)),
    }),
    ("jsma", SMALL, 64, L0(), {"ART": art(evasion.SaliencyMapMethod, theta=1.0, gamma=0.145, **QUIET)}),
]  # fmt: skip


def peer_run(peer: Peer, model: nn.Module, pixels: Tensor, labels: Tensor, threat: Any) -> str:
    right = correct(model, pixels, labels)
    examples = peer(model, pixels[right], labels[right], threat).detach()
    held = correct(model, examples, labels[right])
    return outcome(int(held.sum()), threat.size(examples - pixels[right])[~held].median().item(), threat)


def outcome(survivors: int, distance: float, threat: Any) -> str:
    return str(survivors) if threat.bounded else f"{survivors} (median {distance:.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    nets = reference(parser.parse_args().assets)
    logging.disable(logging.WARNING)
    columns = "Attack, Model, Images, Fastest peer, Survivors: ours, peer, Seconds: ours, peer, Times faster"
    print_row(columns.split(", "), header=True)
    for method, name, count, threat, peers in CASES:
        model, data = nets.load(name).requires_grad_(False), nets.images("cifar10_test", count)
        report, seconds = timed(stockade.attack, model, data, threat, method=method, device="cpu")
        runs = {peer: timed(peer_run, run, model, *data, threat) for peer, run in peers.items()}
        peer = min(runs, key=lambda peer: runs[peer][1])
        (theirs, peer_seconds), ours = runs[peer], outcome(report.robust_correct, report.median_distance, threat)
        print_row(
            [method.split(":")[0], name, count, peer, ours, theirs, seconds, peer_seconds, peer_seconds / seconds]
        )


if __name__ == "__main__":
    main()
