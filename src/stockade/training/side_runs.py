"""Ordinary training of a network that a method needs before it can start."""

from torch import nn

from stockade.training.course import Course
from stockade.training.loop import History, fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


def train_plainly(model: nn.Module, course: Course, name: str, epochs: int | None) -> History:
    """By default for as many epochs as the main run, up to 30."""
    rate = 0.01 if course.pretrained else 0.1
    recipe = Recipe(epochs=epochs or min(course.recipe.epochs, 30), rate=rate, schedule="triangle", peak=0.25)
    return fit(model, course.side_course(name, Standard(), recipe), f"Training {name}")
