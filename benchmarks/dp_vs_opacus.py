"""dp-sgd beside each of Opacus's modes: ResNet-20 with group norm on CIFAR-10, in samples of about 512 images."""

import argparse
import time
import warnings
from pathlib import Path

import torch
from backdoor_zoo import images
from common import in_fresh_process, peak_megabytes, print_row

import stockade
from stockade import zoo

IMAGES, SAMPLE = 2048, 512


def ours(assets: Path) -> tuple[float, int]:
    warnings.simplefilter("ignore")
    report = stockade.train("resnet20", images(assets, "cifar10", "train", IMAGES), method="dp-sgd", epochs=2)
    return report.images_per_second, peak_megabytes()


def opacus(assets: Path, mode: str, physical: int) -> tuple[float, int]:
    """It leaves out the first sample's time. `physical` is the size of one pass."""
    from opacus import PrivacyEngine
    from opacus.utils.batch_memory_manager import BatchMemoryManager
    from opacus.validators import ModuleValidator

    warnings.simplefilter("ignore")
    data = images(assets, "cifar10", "train", IMAGES)
    model = ModuleValidator.fix(zoo.build("resnet20", channels=3, size=(32, 32), classes=10))
    criterion = torch.nn.CrossEntropyLoss()
    model, optimiser, *criteria, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data.pixels(), data.labels), SAMPLE),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    seen, start = 0, None
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=physical, optimizer=optimiser) as batches:
        for pixels, labels in batches:
            optimiser.zero_grad()
            [*criteria, criterion][0](model(pixels), labels).backward()
            optimiser.step()
            if (seen := seen + len(labels)) >= SAMPLE / 2 and start is None:
                seen, start = 0, time.perf_counter()
    return seen / (time.perf_counter() - start), peak_megabytes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    assets = parser.parse_args().assets
    print_row(["Code", "Images a pass", "Images a second", "Peak MB"], header=True)
    print_row(["stockade", "its choice", *in_fresh_process(ours, assets)])
    for mode in ("hooks", "ew", "ghost"):
        for physical in (32, 64, 256):
            print_row([f"Opacus, {mode}", physical, *in_fresh_process(opacus, assets, mode, physical)])
