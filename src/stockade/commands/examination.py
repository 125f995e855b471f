"""What `audit` and `attack` share: getting model and data ready, and turning a search into a report."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from stockade.auditing.cam import Cam
from stockade.auditing.evaluation import evaluate
from stockade.auditing.findings import model_checks
from stockade.auditing.logbook import Logbook
from stockade.auditing.search import Case
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    input_settings,
    open_labelled,
    open_model,
)
from stockade.core.borrowing import borrowed, choose_device, isolated
from stockade.core.classifier import Passes
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.outputs import OutputKind
from stockade.core.pooling import Tap
from stockade.core.progress import Deadline
from stockade.core.ranks import Ranks, current_ranks
from stockade.core.subject import Subject, counting
from stockade.core.threats import Threat
from stockade.reports.examples import check_png
from stockade.reports.robustness import NEAR_CHANCE, RobustnessReport, figures, finding, percent


class Options(Naming, total=False):
    """Further options of `audit` and `attack`. See docs/audit.md."""

    outputs: OutputKind | None
    batch_size: int | None
    tune: bool
    minutes: float | None
    png: bool
    out: str | Path | None
    force: bool


@dataclass(frozen=True, eq=False)
class Examination:
    subject: Subject
    images: Images
    seed: int
    device: torch.device
    options: Options
    settings: dict[str, Any]
    notes: list[str]
    started: float
    ranks: Ranks

    def run(
        self,
        threats: Sequence[Threat],
        search: Callable[[Case], None],
        attack: str | None,
        target: int | None = None,
        cam: Cam | None = None,
    ) -> tuple[RobustnessReport, Logbook]:
        """The report, but for what only the command knows. `attack` is None for an audit."""
        subject = self.subject
        self.ranks.require_same({"threat": list(map(str, threats)), "attack": attack, "target": target})
        bare = subject.bare or subject
        tap = cam and Tap.find(
            bare.modules["original"], self.images[torch.tensor([0, 0])].pixels(self.device), cam.layer, spatial=True
        )
        tally, log = evaluate(
            subject, self.images, threats, search, seed=self.seed, device=self.device, ranks=self.ranks, target=target
        )
        budgets = {"norm": threats[0].norm, "eps": [threat.eps for threat in threats[::-1] if threat.bounded]}
        report = RobustnessReport(
            command="audit" if attack is None else "attack",
            finding=finding(tally, attack),
            notes=self.notes,
            settings=self.settings | budgets,
            forward_passes=subject.judge.passes.forward,
            backward_passes=subject.judge.passes.backward,
            tried=[{"name": name, **asdict(effort)} for name, effort in log.stages.items()],
            checks=model_checks(subject),
            not_tried=[],
            png=self.options.get("png", False),
            **figures(tally, subject.judge.random),
        )
        if cam and tap:
            report.activation_maps = cam.explain(
                bare.modules["original"], bare.original.forward, tap, tally, self.device
            )
            report.settings["cam"] = str(tap)
        chance = 1 / subject.judge.readout.classes
        if report.clean_accuracy <= chance + 0.1 * (1 - chance):
            report.warnings.append(
                f"{NEAR_CHANCE}, at {percent(report.clean_accuracy)}. Check the weights, "
                "the order of the classes, and that --mean and --std are applied exactly once."
            )
        if not report.finished:
            report.warnings.append(
                f"Time ran out with {report.images:,} of {len(self.images):,} images examined, perhaps not in full, "
                "so the figure may be too high. Raise --minutes, or take fewer images with --limit."
            )
        return report, log

    @property
    def ending(self) -> tuple[float, str | Path | None, bool]:
        """For `Report.conclude`, which the command calls itself so that warnings point at its caller."""
        return self.started, self.options.get("out"), self.options.get("force", False)


@contextmanager
def examine(
    model: ModelName, data: object, seed: int, device: str | torch.device | None, options: Options
) -> Iterator[Examination]:
    started, deadline = time.perf_counter(), Deadline.after(options.get("minutes"))
    check_options(options, Options)
    seed, device, ranks = check_seed(seed), choose_device(device), current_ranks()
    with isolated(seed, device):
        ranks.once(lambda: RobustnessReport.check_destination(options.get("out"), options.get("force", False)))
        opened = open_model(model, options)
        with borrowed(opened, device) as module:
            with counting(module, reading := Passes()):
                images = open_labelled(data, options, seed, opened.card, module)
            if options.get("png"):
                check_png(images.shape[0])
            settings = input_settings(model, opened, data, images, options)
            subject = Subject.prepare(
                module,
                images,
                device,
                outputs=options.get("outputs"),
                batch_size=options.get("batch_size"),
                tuning=options.get("tune", True),
            )
            subject.judge.passes.forward += reading.forward
            names, classes = images.class_names, subject.judge.readout.classes
            require(
                names is None or len(names) == classes,
                f"There are {len(names or ())} class names for the model's {classes} classes. Give --classes.",
            )
            settings |= {
                "seed": seed,
                "device": str(device),
                "outputs": subject.judge.readout.kind,
                "batch_size": subject.tuned.batch_size,
                "tuning": list(subject.levers),
                "minutes": options.get("minutes"),
                "processes": ranks.size,
            }
            ranks.require_same(
                {name: settings[name] for name in ("weights_sha256", "data_sha256", "mean", "std", "seed")}
            )
            notes = [*opened.card.notes, *images.notes]
            yield Examination(subject.until(deadline), images, seed, device, options, settings, notes, started, ranks)
