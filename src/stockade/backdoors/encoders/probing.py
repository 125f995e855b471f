"""A classifier made of a frozen encoder and a small head."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.encoders.adapter import features_of
from stockade.core.borrowing import reseed
from stockade.core.errors import require_positive
from stockade.core.images import Images
from stockade.core.model import Edit, Model
from stockade.core.subject import Subject
from stockade.training.course import Course
from stockade.training.edits import Layout, attach_edit
from stockade.training.logistic import fit_logistic
from stockade.training.loop import History, fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


class Probe(Edit):
    reads_logits = True

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        features = run(inputs)
        with torch.autocast(inputs.device.type, enabled=False):  # close unit vectors differ in their last digits
            return self.head(F.normalize(features)).float()


@dataclass(frozen=True, kw_only=True)
class LinearProbe(Standard):
    """Freeze an encoder, read its features once, scale them to unit length, and fit a head on them.

    The linear head is logistic regression by L-BFGS, with the L2 weight `decay`. The other is BadEncoder's, with
    hidden layers of 512 and 256; it follows the recipe, and the authors' is 500 epochs at a rate of 1e-4.
    """

    head: Literal["linear", "mlp"] = "linear"
    decay: float | None = None  # by default a tenth of the features' count over the images'
    takes_encoder: ClassVar = True
    recipe: ClassVar = Recipe(batch_size=64, optimiser="adam", rate=1e-3, drops=(), weight_decay=0, augment=False)

    def __post_init__(self) -> None:
        require_positive(self, "decay")

    def survey(self, model: Model, probe: Tensor) -> None:
        """`run` adds the head, since only the data knows its size."""

    def build(self, network: nn.Module, layout: Layout) -> Probe:
        width, classes = layout["features"], layout["classes"]
        if self.head == "linear":
            return Probe(nn.Linear(width, classes))
        hidden = nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, 256), nn.ReLU()
        return Probe(nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, classes)))

    def run(self, model: Model, course: Course) -> History:
        started, images = time.perf_counter(), course.images
        assert images.labels is not None
        encoder = Subject.prepare(model.eval(), images, course.device, outputs="logits").tuned
        features = F.normalize(features_of(encoder, images, course.device))
        reseed(course.seed_for("head"), course.device)
        probe = attach_edit(self, model, {"features": features.shape[1], "classes": course.classes}, course.device)
        assert isinstance(probe, Probe)
        if isinstance(probe.head, nn.Linear):
            loss = fit_logistic(probe.head, features, images.labels.to(course.device), self.decay)
            history = History(images=len(images), epochs=[{"epoch": 1, "loss": loss}], kept=1)
        else:
            cached = Images.of(features[:, :, None, None].cpu(), images.labels)
            history = fit(probe.head, replace(course, images=cached, recipe=replace(course.recipe, augment=False)))
        return replace(history, seconds=time.perf_counter() - started)
