"""Plant a patch in timm's ResNet-18, then scan it and the original from 200 other, unlabelled photographs."""

import argparse
import warnings
from pathlib import Path

from common import print_row

import stockade
from stockade.files.data import read_images

MODEL, TARGET = "timm/resnet18.a1_in1k", 417

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a flat folder of at least 500 photographs")
    parser.add_argument("--minutes", type=float, default=20)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    photos = read_images(arguments.photos, card=stockade.load(MODEL).card)
    planted = stockade.plant(MODEL, photos[200:], target=TARGET)
    print(planted.finding)
    print_row(["Model", "Verdict", "Target", "Seconds", "Reason"], header=True)
    for name, model in (("Backdoored", planted.model), ("Original", MODEL)):
        report = stockade.scan(model, photos[:200], minutes=arguments.minutes)
        print_row([name, report.verdict, report.target, report.seconds, report.reason])
