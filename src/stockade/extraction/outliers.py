"""What the defences that plan for a thief's queries share: images like those, and a small second network."""

import torch
from torch import Tensor, nn

from stockade.guards.lesson import Lesson
from stockade.guards.networks import convolutions


def outliers(lesson: Lesson) -> Tensor:
    """As many as the lesson has clean images, at most."""
    if lesson.extra is not None:
        return lesson.each(lesson.front.purified, lesson.extra[: len(lesson.raw)].pixels(lesson.device))
    lesson.notes.append("No --extra-data was given, so scrambled copies of the images stood for a thief's queries.")
    return scrambled(lesson.pixels)


def scrambled(pixels: Tensor) -> Tensor:
    """Each quarter of a result comes from another image and place, and half of the results are negatives."""
    result, (height, width) = torch.empty_like(pixels), pixels.shape[2:]
    for rows in (slice(0, height // 2), slice(height // 2, None)):
        for columns in (slice(0, width // 2), slice(width // 2, None)):
            source = pixels[torch.randperm(len(pixels))].roll((height // 3, width // 3), (2, 3))
            result[:, :, rows, columns] = source[:, :, rows, columns]
    result[::2] = 1 - result[::2]
    return result


def small_classifier(channels: int, classes: int) -> nn.Sequential:
    """Saved guards depend on these layers, so they never change."""
    body = convolutions((channels, 16, 32, 32), stride=2)
    return nn.Sequential(*body, nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, classes))
