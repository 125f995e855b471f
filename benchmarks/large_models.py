"""Time and memory of audits of pretrained models on photographs, and how they grow with images and classes."""

import argparse
import csv
import tempfile
from pathlib import Path

import torch
from common import in_fresh_process, peak_megabytes, print_row, timed

import stockade

RESNET, VIT = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"


def link_class_folders(photos: Path, folder: Path, classes: list[int] | None = None) -> dict[int, int]:
    """Lay the photographs out as a user would, and count each class. Folders are named by class index."""
    counts: dict[int, int] = {}
    with (photos / "dev_dataset.csv").open(encoding="utf-8") as table:
        for row in csv.DictReader(table):
            file, label = photos / "images" / f"{row['ImageId']}.png", int(row["TrueLabel"]) - 1
            if file.exists() and (classes is None or label in classes):
                place = folder / str(label if classes is None else classes.index(label))
                place.mkdir(parents=True, exist_ok=True)
                (place / file.name).symlink_to(file.resolve())
                counts[label] = counts.get(label, 0) + 1
    return counts


def save_five_class_model(classes: list[int], folder: Path) -> None:
    """The ViT, with only five rows of its head."""
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(VIT)
    names, head = model.config.id2label, model.classifier
    model.config.id2label = {number: names[label] for number, label in enumerate(classes)}
    model.config.label2id = {name: number for number, name in model.config.id2label.items()}
    head.weight, head.bias = (torch.nn.Parameter(tensor[classes].detach()) for tensor in (head.weight, head.bias))
    model.save_pretrained(folder)
    AutoImageProcessor.from_pretrained(VIT).save_pretrained(folder)


def measure(name: str, data: Path, count: int, eps: str) -> list[object]:
    """Reading the files and saving the report are timed; loading the model is not."""
    model = stockade.load(name)
    loaded = peak_megabytes()
    with tempfile.TemporaryDirectory() as out:
        report, seconds = timed(stockade.audit, model, data, stockade.Linf(eps), limit=count, out=out)
    counts = report.images, report.clean_correct, report.robust_correct, report.backward_passes
    return [name if name in (RESNET, VIT) else "5-class ViT folder", eps, *counts, seconds, loaded, peak_megabytes()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="the NIPS 2017 development set: dev_dataset.csv and images/")
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as scratch:
        everything, five, small_model = (Path(scratch, name) for name in ("all", "five", "model"))
        counts = link_class_folders(photos, everything)
        classes = sorted(counts, key=lambda label: (-counts[label], label))[:5]
        link_class_folders(photos, five, classes)
        in_fresh_process(save_five_class_model, classes, small_model)
        columns = "Model, Linf, Images, Correct, Survivors, Gradients, Seconds, MB after loading, Peak MB"
        print_row(columns.split(", "), header=True)
        for case in (
            (RESNET, everything, 90, "4/255"),
            (RESNET, everything, 900, "4/255"),
            (RESNET, everything, 24, "0.25/255"),
            (VIT, everything, 24, "4/255"),
            (str(small_model), five, 24, "4/255"),
        ):
            print_row(in_fresh_process(measure, *case))


if __name__ == "__main__":
    main()
