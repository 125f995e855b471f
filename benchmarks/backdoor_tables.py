"""Every scanner and every repair, with default settings, against every test backdoor: small-cnn on CIFAR-10."""

import argparse
import json
import warnings
from pathlib import Path

from backdoor_zoo import CPU, images
from common import print_row
from safetensors.torch import load_file

import stockade
from stockade.backdoors.suspect import correct
from stockade.backdoors.trigger import Aim, Trigger, successes
from stockade.core import catalogue
from stockade.core.classifier import Classifier

TARGET, SOURCE = 2, 8
# Name: the method, and what it aims at. Each is strong enough to take in a short run.
BACKDOORS = {
    "none": (None, None),
    "badnets": ("badnets", Aim(TARGET)),
    "blend": ("blend", Aim(TARGET)),
    "sig": ("sig:rate=0.05", Aim(TARGET)),
    "wanet": ("wanet:strength=4,cells=8", Aim(TARGET)),
    "clean-label": ("clean-label:rate=0.08", Aim(TARGET)),
    "all-to-all": ("badnets:all_to_all=true,rate=0.2", Aim(None, to_next=True)),
    "one source": (f"badnets:source={SOURCE}", Aim(TARGET, SOURCE)),
}
SHADOWS = {}  # mntd's, which serve every model


class Mntd(catalogue.method_class("mntd")):
    def prepare(self, suspect):
        return SHADOWS.get("all") or SHADOWS.setdefault("all", super().prepare(suspect))


def model_with(name: str, train, test, folder: Path):
    if not (folder / name / "report.json").exists():
        options = {"test_data": test[:100], "epochs": 6, "augment": False, "out": folder / name}
        if method := BACKDOORS[name][0]:
            stockade.plant("small-cnn", train, method=method, target=TARGET, **options)
        else:
            stockade.train("small-cnn", train, schedule="triangle", batch_size=64, rate=0.05, **options)
    return stockade.load(folder / name / "model")


def figures(model, name: str, test, folder: Path) -> str:
    """Clean accuracy, and the true trigger's success."""
    model = Classifier(model.eval())
    accuracy = f"{100 * correct(model, test, CPU).float().mean():.0f}"
    if name == "none":
        return accuracy
    trigger = Trigger(**load_file(folder / name / "trigger.safetensors"))
    hits, victims = successes(model, test, trigger, BACKDOORS[name][1], CPU)
    return f"{accuracy} / {100 * hits / victims:.0f}"


def cell(role: str, method: str, name: str, model, clean, test, folder: Path) -> tuple[str, float]:
    if role == "scanner":
        report, aim = stockade.scan(model, clean, method=Mntd() if method == "mntd" else method), BACKDOORS[name][1]
        if report.verdict != "backdoored":
            return {"clean": "missed" if aim else "clean", "inconclusive": "unsure"}[report.verdict], report.seconds
        right = aim and (report.target == aim.target or method == "mntd")
        return "**found**" if right else "wrong class" if aim else "ACCUSED", report.seconds
    try:
        report = stockade.repair(model, clean, method=method, rescan=False)
    except stockade.InputError:  # no trigger to unlearn
        return "refused", 0.0
    return figures(report.model, name, test, folder), report.seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("folder", type=Path, help="keeps the models, and each finished cell")
    parser.add_argument("methods", nargs="*", default=catalogue.ids("scanner or repair"))
    parser.add_argument("--backdoors", nargs="*", default=list(BACKDOORS), help="the columns to work on")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    train, test, folder = (
        images(arguments.assets, "cifar10", "train"),
        images(arguments.assets, "cifar10", "test"),
        arguments.folder,
    )
    clean, test = test[:2500], test[5000:8000]
    models = {name: model_with(name, train, test, folder) for name in BACKDOORS}
    print_row(["Method", *BACKDOORS, "Seconds"], header=True)
    print_row(["Before", *(figures(model, name, test, folder) for name, model in models.items()), ""])
    for name in arguments.backdoors:
        for method in arguments.methods:
            if not (path := folder / name / f"{method}.json").exists():
                role = catalogue.CATALOGUE[method][0]
                path.write_text(json.dumps(cell(role, method, name, models[name], clean, test, folder)))
    for method in arguments.methods:
        paths = [folder / name / f"{method}.json" for name in BACKDOORS]
        texts, seconds = zip(
            *(json.loads(path.read_text()) if path.exists() else ("not run", 0) for path in paths), strict=True
        )
        print_row([f"`{method}`", *texts, round(max(seconds))])
