"""A model being trained, and one step of that."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.features import Site, find_sites
from stockade.training.batch import Batch, Memory
from stockade.training.course import Course
from stockade.training.edits import told_labels
from stockade.training.optimisers import make_optimiser
from stockade.training.speed import Frozen, Speed


class Learner:
    """An objective with a `step(learner, batch)` of its own builds it from `learn`, or `backward` and `update`."""

    def __init__(self, model: nn.Module, course: Course) -> None:
        self.model, self.course, self.memory, self.updates = model, course, Memory(), 0
        self.probe = course.images[:2].pixels(course.device)
        course.speed.lay_out(model)
        undecayed = [weight for addon in course.addons for weight in addon.undecayed(self)]
        self.optimiser = make_optimiser(model, course.recipe, undecayed, course.speed.dtype)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        speeds = zip(course.teachers, chain(course.teacher_speeds, repeat(Speed())), strict=False)
        self.teachers = tuple(Frozen(teacher, self.probe, speed)() for teacher, speed in speeds)
        self.tensors = model.state_dict()  # live views
        self._view: Classifier | None = None

    @functools.cached_property
    def sites(self) -> list[Site]:
        with self.course.speed.applied(self.course.device, exact=True):
            return find_sites(self.model, self.probe)

    @functools.cached_property
    def _frozen(self) -> Frozen:
        return Frozen(self.model, self.probe, self.course.speed)

    def frozen(self) -> Classifier:
        self._view = self._view or self._frozen()
        return self._view

    def step(self, batch: Batch) -> float:
        """Learn from one batch. The result is its loss, as a mean over the ranks."""
        self._view, objective = None, self.course.objective
        batch = replace(
            batch, memory=self.memory, teachers=self.teachers, prepared=self.course.prepared, tuned=self.frozen
        )
        for addon in self.course.addons:
            batch = addon.transform(self, batch)
        with told_labels(self.model, batch.labels):
            if hasattr(objective, "step"):
                loss = objective.step(self, batch)
            else:
                with self.course.speed.applied(self.course.device):
                    crafted = objective.craft(self.model, batch)
                loss = self.learn(batch, crafted)
        self.course.ranks.average([loss])
        return loss.item()

    def learn(self, batch: Batch, crafted: Any) -> Tensor:
        with ExitStack() as stack:
            for addon in self.course.addons:
                stack.enter_context(addon.around_update(self, batch, lambda: self.score(batch, crafted)))
            loss = self.backward(self.score(batch, crafted) + self.penalty(batch))
            self.update()
        self.settle()
        return loss

    def score(self, batch: Batch, crafted: Any) -> Tensor:
        with self.course.speed.applied(self.course.device):
            loss = self.course.objective.score(self.model, batch, crafted)
        require(
            isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad,
            f"{type(self.course.objective).__name__}.score must return one number that has a gradient: the mean loss.",
        )
        return loss.reshape(())

    def penalty(self, batch: Batch) -> Tensor | float:
        with self.course.speed.applied(self.course.device, exact=True):
            return sum(addon.penalty(self, batch) for addon in self.course.addons)

    def backward(self, loss: Tensor) -> Tensor:
        loss.backward()
        return loss.detach().float()

    def update(self) -> None:
        course = self.course
        if course.ranks.size > 1:
            # By hand: DistributedDataParallel lets ranks drift apart when a step has several passes.
            for weight in self.weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            statistics = [buffer for name, buffer in self.model.named_buffers() if self._is_learned(name, buffer)]
            course.ranks.average([*(weight.grad for weight in self.weights if weight.grad is not None), *statistics])
        for group in self.optimiser.param_groups:
            group["lr"] = course.recipe.rate_at((self.updates + 0.5) / (course.batches * course.replays))
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.updates, self._view = self.updates + 1, None

    def _is_learned(self, name: str, buffer: Tensor) -> bool:
        """Constants are left alone, since a mean over three ranks would round them."""
        return buffer.is_floating_point() and name in self.tensors and "running" in name

    def settle(self) -> None:
        """What follows each update, once the weights are the true ones again."""
        for addon in self.course.addons:
            addon.after_update(self)

    def result(self) -> dict[str, Tensor]:
        """A copy of the weights that the run would return now."""
        offered = (addon.result(self) for addon in self.course.addons)
        weights = next(filter(None, offered), None) or self.model.state_dict()
        return {name: value.detach().to("cpu", copy=True) for name, value in weights.items()}

    def state(self) -> dict[str, Any]:
        own = {
            "memory": {name: value.cpu() for name, value in self.memory.items()},
            "buffers": {name: value.cpu() for name, value in self.model.named_buffers() if name in self.tensors},
        }
        shared = {"weights": self.model.state_dict(), "optimiser": self.optimiser.state_dict(), "updates": self.updates}
        return shared | {"ranks": self.course.ranks.gather(own)}

    def restore(self, state: dict[str, Any]) -> None:
        own = state["ranks"][self.course.ranks.rank]
        self.model.load_state_dict(state["weights"])
        self.model.load_state_dict(own["buffers"], strict=False)
        self.optimiser.load_state_dict(state["optimiser"])
        self.memory.update({name: value.to(self.course.device) for name, value in own["memory"].items()})
        self.updates = state["updates"]
