"""The fastest way to train a given model on a given machine."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stockade.core.borrowing import copy_of, evaluating, in_eval_mode, same_draws
from stockade.core.classifier import Classifier, Slope
from stockade.core.tuning import Anatomy, TunedCopy, agrees, levers, may_gain_from_bfloat16


@dataclass(frozen=True)
class Speed:
    """Each of these changes how sums round, so a run fixes them at its start."""

    channels_last: bool = False  # and a tuned copy for attacks in eval mode
    bfloat16: bool = False
    reshape: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bfloat16 else torch.float32

    def lay_out(self, model: nn.Module) -> None:
        for weight in model.parameters():
            if weight.ndim == 4:
                layout = torch.channels_last if self.channels_last else torch.contiguous_format
                weight.data = weight.data.clone(memory_format=layout)

    @contextmanager
    def applied(self, device: torch.device, exact: bool = False) -> Iterator[None]:
        """Every pass through a model that is laid out belongs in here."""
        with levers(device, torch.float32 if exact else self.dtype, self.reshape):
            yield


class Frozen:
    """A model in eval mode, as attacks take it. Call it again after the weights change."""

    def __init__(self, model: nn.Module, probe: Tensor, speed: Speed) -> None:
        with evaluating(model), speed.applied(probe.device, exact=True):
            anatomy = Anatomy.of(model, probe[:2])
        self.model, self.batch_size = model, anatomy.batch_size(probe) * (4 if speed.bfloat16 else 1)
        self.twin = TunedCopy(model, anatomy, speed.dtype, speed.reshape) if speed.channels_last else None

    def __call__(self) -> Classifier:
        if self.twin is None:
            return Classifier(in_eval_mode(self.model), self.batch_size)
        self.twin.refresh()
        return Classifier(self.twin, self.batch_size)


def choose_speed(model: nn.Module, probe: Tensor, exact: bool = False) -> Speed:
    """The last of plain, channels-last and bfloat16 that agrees with the model and is not slower.

    Near ties go to the later one and small models are not timed, so that jitter does not change the choice.
    """
    with evaluating(model):
        anatomy = Anatomy.of(model, probe[:2])
    probe = probe[: 2 * anatomy.batch_size(probe)]
    model, best = copy_of(model).train(), Speed()
    with same_draws(probe.device):
        seconds = _seconds(model, probe, best, anatomy.heavy)  # it also gives fresh batch norms something to fold
        expected = _slope(model, probe, best)
        worth_trying = anatomy.heavy and not exact and may_gain_from_bfloat16(probe.device)
        for bfloat16 in (False, True) if worth_trying else (False,):
            for speed in (Speed(True, bfloat16), Speed(True, bfloat16, reshape=True)):
                try:
                    trial = copy_of(model)
                    speed.lay_out(trial)
                    found, taken = _slope(trial, probe, speed), _seconds(trial, probe, speed, anatomy.heavy)
                except Exception:  # any model may reject any lever
                    continue
                if agrees(found, expected, *((0.2, 0.6) if bfloat16 else (1e-3, 0.98))) and taken <= 1.3 * seconds:
                    best, seconds = speed, taken
                break
    return best


def _slope(model: nn.Module, probe: Tensor, speed: Speed) -> Slope:
    return Frozen(model, probe, speed)().slope(probe[:8], lambda logits, _: logits[:, 1] - logits[:, 0])


def _seconds(model: nn.Module, probe: Tensor, speed: Speed, timed: bool) -> float:
    timings = list[float]()
    while not timings or (timed and len(timings) < 3 and (len(timings) < 2 or sum(timings) < 1)):
        start = time.perf_counter()
        with speed.applied(probe.device):
            loss = model(probe.clone()).square().mean()
        loss.backward()
        loss.item()  # waits for a GPU
        timings.append(time.perf_counter() - start)
    return min(timings) if timed else 0.0
