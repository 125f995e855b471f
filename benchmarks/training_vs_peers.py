"""pgd-at and trades beside ART's trainers and a plain PyTorch loop: speed, memory and the robustness reached.

Every side trains the same ResNet-20 on the same CIFAR-10 images, on the CPU, with 10 attack steps, batches of 128,
SGD at a constant rate and no augmentation.
"""

import argparse
import importlib
import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from common import in_fresh_process, peak_megabytes, print_row, reference, timed
from torch import Tensor, nn

import stockade
from stockade.core.catalogue import method_class
from stockade.core.images import Images
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.recipe import Recipe
from stockade.training.speed import choose_speed

EPS, STEPS, BATCH, RATE = 8 / 255, 10, 128, 0.01
START = Path("runs/benchmark-models/resnet20-start")


def optimiser_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=5e-4)


def ours(method: str, model: nn.Module, pixels: Tensor, labels: Tensor) -> None:
    """The loop of `train`, with its tuning. The peers have no validation or closing audit, so those are left out."""
    recipe = Recipe(epochs=1, rate=RATE, batch_size=BATCH, drops=(), ramp=0, augment=False)
    course = Course(
        images=Images.of(pixels, labels),
        classes=10,
        objective=method_class(method)(),
        threat=stockade.Linf(EPS),
        recipe=recipe,
        device=pixels.device,
        speed=choose_speed(model, pixels[:64]),
    )
    fit(model, course)


def plain(method: str, model: nn.Module, pixels: Tensor, labels: Tensor) -> None:
    def divergence(logits: Tensor, clean: Tensor) -> Tensor:
        return F.kl_div(logits.log_softmax(1), clean.softmax(1), reduction="batchmean")

    optimiser, trades = optimiser_for(model), method == "trades"
    for rows in torch.randperm(len(pixels)).split(BATCH):
        clean, classes = pixels[rows], labels[rows]
        model.eval()
        with torch.no_grad():
            answers = model(clean) if trades else None
        points = clean + (0.001 * torch.randn_like(clean) if trades else EPS * (2 * torch.rand_like(clean) - 1))
        for _ in range(STEPS):
            logits = model(points.requires_grad_())
            loss = divergence(logits, answers) if trades else F.cross_entropy(logits, classes)
            points = points.detach() + EPS / 4 * torch.autograd.grad(loss, points)[0].sign()
            points = points.clamp(clean - EPS, clean + EPS).clamp(0, 1)
        model.train()
        logits = model(clean if trades else points)
        loss = F.cross_entropy(logits, classes) + (6 * divergence(model(points), logits) if trades else 0)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def art(method: str, model: nn.Module, pixels: Tensor, labels: Tensor) -> None:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainer, AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    shape, optimiser = pixels.shape[1:], optimiser_for(model)
    wrapped = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), shape, 10, optimiser, clip_values=(0, 1), device_type="cpu"
    )
    settings = {"eps": EPS, "eps_step": EPS / 4, "max_iter": STEPS, "num_random_init": 1}
    attack = ProjectedGradientDescent(wrapped, **settings, verbose=False)  # its default batch of 32 is its fastest here
    if method == "trades":
        trainer = AdversarialTrainerTRADESPyTorch(wrapped, attack, beta=6.0)
    else:  # AdversarialTrainerMadryPGD is this, without a say in the attack's batch size or progress bars
        trainer = AdversarialTrainer(wrapped, attack, ratio=1.0)
    trainer.fit(pixels.numpy(), F.one_hot(labels, 10).float().numpy(), batch_size=BATCH, nb_epochs=1)


def measure(assets: Path, side: str, method: str, count: int) -> tuple[float, int, int, int]:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    nets, model = reference(assets), stockade.load(START / "model")
    data = nets.images("cifar10_train_20k", count)
    torch.optim.SGD(model.parameters())  # the first optimiser imports much of torch; no side is timed importing
    if side == "ART":
        importlib.import_module("art.defences.trainer")
    _, seconds = timed({"stockade": ours, "plain loop": plain, "ART": art}[side], method, model, *data)
    peak = peak_megabytes()
    report = stockade.audit(model, nets.images("cifar10_test", 500), stockade.Linf(EPS), device="cpu")
    return count / seconds, peak, report.clean_correct, report.robust_correct


def warm_up(assets: Path) -> None:
    """A little ordinary training, so that a short run can show how much robustness each side then adds."""
    stockade.train("resnet20", assets / "data/cifar10_train_20k.npz", epochs=1, schedule="triangle", out=START)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--images", type=int, default=4096)
    options = parser.parse_args()
    if not (START / "report.json").exists():
        in_fresh_process(warm_up, options.assets)
    columns = "Method, Trainer, Images a second, We are faster by, Peak MB, Correct of 500, Survivors"
    print_row(columns.split(", "), header=True)
    speed, *rest = in_fresh_process(measure, options.assets, "stockade", "standard", options.images)
    print_row(["standard, as a control", "stockade", speed, "", *rest])
    for method in ("pgd-at", "trades"):
        speeds = []
        for side in ("stockade", "plain loop", "ART"):
            speed, *rest = in_fresh_process(measure, options.assets, side, method, options.images)
            speeds.append(speed)
            print_row([method, side, speed, speeds[0] / speed if speeds[1:] else "", *rest])


if __name__ == "__main__":
    main()
