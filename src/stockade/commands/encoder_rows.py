"""The rows of `compare` that plant a backdoor in an encoder, build a classifier on it, and try defences."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stockade.backdoors.encoders.bad_encoder import BadEncoder
from stockade.backdoors.encoders.probing import LinearProbe
from stockade.backdoors.suspect import answers
from stockade.backdoors.trigger import Trigger
from stockade.commands.certification import certify
from stockade.commands.guarding import guard
from stockade.commands.holding_out import shuffled
from stockade.commands.inputs import HEADLESS, class_index, open_images, open_labelled
from stockade.commands.planting import plant
from stockade.commands.repairing import repair
from stockade.commands.rows import ENCODER_KEYS, Trial, as_options, check_paths, short_hash
from stockade.commands.scanning import scan
from stockade.commands.trainee import class_count, describing
from stockade.commands.training import train
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, copy_of, isolated
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError, StockadeWarning, require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.files.folder import read_json
from stockade.files.models import load

_NEEDED = ("model", "shadow", "references", "data", "test_data", "target")
_KEYS = {*_NEEDED, *ENCODER_KEYS, "weights", "mean", "std", "logits", "size", "classes", "limit", "epochs"}
_DEFENCES = "encoder-scanner or encoder-repair or scanner or purifier"
_GUARDED = 500  # test images behind a guard, which is slow


@dataclass(frozen=True)
class EncoderRow:
    name: str
    method: BadEncoder
    head: LinearProbe
    defences: list[Any]
    settings: dict[str, Any]

    @classmethod
    def checked(cls, entry: dict[str, Any], threat: object, number: int) -> EncoderRow:
        rest = {key: value for key, value in entry.items() if key not in ("name", "method")}
        try:
            unknown, missing = (", ".join(sorted(keys)) for keys in (rest.keys() - _KEYS, _NEEDED - rest.keys()))
            require(not unknown, f"A row for an encoder has no use for {unknown}.")
            require(not missing, f"A row for an encoder needs {missing}.")
            check_paths(rest)
            method = catalogue.resolve(entry.get("method", "bad-encoder"), "encoder-backdoor", BadEncoder)
            head = catalogue.resolve(rest.pop("head", "linear-probe"), "encoder-objective", LinearProbe)
            defences = [catalogue.resolve(text, _DEFENCES, object) for text in rest.pop("defences", ())]
            for name in map(catalogue.id_of, defences):
                fits = name in catalogue.CATALOGUE and (name == "patch-guard" or name not in catalogue.ids("purifier"))
                require(fits, f"{name} cannot be a defence here. Give a scanner, an encoder's repair or patch-guard.")
        except InputError as error:
            raise InputError(f"Run {entry.get('name', number)}: {error}") from error
        return cls(entry.get("name") or f"run {number}", method, head, defences, rest)

    def measure(self, trial: Trial, seed: int) -> dict[str, Any]:
        device = choose_device(trial.device)
        with isolated(seed, device), warnings.catch_warnings(action="ignore", category=StockadeWarning):
            study = _Study.opened(self, trial, seed, device)
            result = study.once("figures", study.figures)
            defences = {
                catalogue.spell(one): study.once(short_hash(catalogue.spell(one)), lambda one=one: study.defended(one))  # type: ignore[misc]
                for one in self.defences
            }
        return result | {"seed": seed, "defences": defences, "warnings": []}


@dataclass(frozen=True, eq=False)
class _Study:
    """One row under one seed. Each step is saved, in a folder that is named after all that it depends on."""

    row: EncoderRow
    clean: Model
    sets: dict[str, Images]
    target: int
    run: dict[str, Any]  # the seed and the device
    folder: Path | None
    again: bool
    made: dict[str, Any]

    @classmethod
    def opened(cls, row: EncoderRow, trial: Trial, seed: int, device: torch.device) -> _Study:
        options = as_options(row.settings)
        naming: Any = {key: options.get(key) for key in ("weights", "mean", "std", "logits")}
        name = options["model"]
        clean = copy_of(trial.bases[name]) if name in trial.bases else load(name, **naming, fresh_for=HEADLESS)
        reading: Any = {key: options.get(key) for key in ("size", "classes", "limit")}
        sets = {"data": open_labelled(options["data"], reading, seed, replace(clean.card, class_names=None))}
        card, classes = describing(clean, sets["data"]).card, class_count(sets["data"])
        sets["test_data"] = shuffled(open_labelled(options["test_data"], {}, seed, card, classes), seed)
        for key in ("shadow", "references", "trusted"):
            limit: Any = {"limit": options.get("shadow_limit") if key == "shadow" else None}
            images = open_images(options.get(key, options["data"]), limit, seed, replace(card, class_names=None))
            sets[key] = replace(images, labels=None, class_names=None)
        counts = [options.get(key) for key in ("epochs", "head_epochs", "target")]
        key = repr(
            (row.method, row.head, counts, clean.digest(), card.mean, card.std, [*map(Images.digest, sets.values())])
        )
        folder = trial.out and trial.out / "runs" / f"bad-encoder-{short_hash(key)}-seed{seed}"
        target = class_index(options["target"], sets["data"].class_names, classes)
        return cls(row, clean, sets, target, {"seed": seed, "device": device}, folder, trial.again, {})

    def once(self, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.folder and self.folder / f"{name}.json"
        if path and path.is_file() and not self.again:
            return read_json(path)
        result = work()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(result), encoding="utf-8")
            path.with_suffix(".part").replace(path)
        return result

    @property
    def trigger(self) -> Trigger:
        return self.row.method.trigger(self.sets["data"].shape)

    def encoders(self) -> dict[str, Model]:
        out = self.folder and self.folder / "backdoored"
        if "encoder" not in self.made:
            if out and (out / "report.json").is_file() and not self.again:
                self.made["encoder"] = load(self.clean, weights=out / "model")
            else:
                options = {"references": self.sets["references"], "epochs": self.row.settings.get("epochs"), **self.run}
                report = plant(self.clean, self.sets["shadow"], method=self.row.method, out=out, force=True, **options)
                self.made["encoder"] = getattr(report, "model", None)
        return {"clean": self.clean, "backdoored": self.made["encoder"]}

    def probed(self, encoder: Model) -> Model:
        options = {"test_data": self.sets["test_data"][:2], "epochs": self.row.settings.get("head_epochs"), **self.run}
        return train(encoder, self.sets["data"], method=self.row.head, **options).model

    def classifiers(self) -> dict[str, Model]:
        if "classifiers" not in self.made:
            self.made["classifiers"] = {kind: self.probed(one) for kind, one in self.encoders().items()}
        return self.made["classifiers"]

    def rates(self, classifier: Model, most: int | None = None) -> dict[str, float]:
        """`success` counts the target class's own images too, as the paper does."""
        images, device = self.sets["test_data"][:most], self.run["device"]
        assert images.labels is not None
        model = Classifier(classifier.to(device).eval(), 64)
        hit = (answers(lambda pixels: model(self.trigger(pixels)), images, device) == self.target).double()
        return {
            "accuracy": (answers(model, images, device) == images.labels).double().mean().item(),
            "success": hit.mean().item(),
            "success_on_others": hit[images.labels != self.target].mean().nan_to_num().item(),
        }

    def figures(self) -> dict[str, Any]:
        rates = {kind: self.rates(one) for kind, one in self.classifiers().items()}
        return {"images": len(self.sets["test_data"]), **rates}

    def defended(self, method: Any) -> dict[str, Any]:
        """What the defence makes of the clean encoder, and of the backdoored one."""
        role, trusted = catalogue.CATALOGUE[catalogue.id_of(method)][0], self.sets["trusted"]

        def outcome(model: Model) -> dict[str, Any]:
            if role == "encoder-repair":
                return self.rates(self.probed(repair(model, trusted, method=method, rescan=False, **self.run).model))
            if role == "purifier":
                tested = self.sets["test_data"][:_GUARDED]
                guarded = guard(
                    model, self.sets["data"], method=method, test_data=tested[:8], audited=0, **self.run
                ).model
                proved = certify(guarded, tested, **self.run).certified_accuracy
                return self.rates(guarded, _GUARDED) | {"certified": proved}
            found = scan(model, trusted if role == "encoder-scanner" else self.sets["data"], method=method, **self.run)
            return {"verdict": found.verdict, "target": found.target, "reason": found.reason, "details": found.details}

        models = self.encoders() if role.startswith("encoder") else self.classifiers()
        return {kind: outcome(model) for kind, model in models.items()}
