"""Choosing the classes to search in full, where there is no time for all of them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.backdoors.budgeted import Patch
from stockade.backdoors.inversion import Inversion, arms_for
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, stamp
from stockade.core.progress import counter

_FEWEST, _MOST = 10, 30  # classes on the list; the typical one is the yardstick
_PROBES, _GLANCE = 400, 8


def shortlist(suspect: Suspect, targets: list[int], cost: int, passes: float) -> list[int]:
    """A class takes `cost` gradients, and there is time for `passes`."""
    if len(targets) * cost <= passes or len(targets) <= _MOST:
        return targets
    rankings = [-_excited(suspect)[targets].cpu()]
    if (rounds := min(int(0.35 * passes / len(targets)), _GLANCE)) >= 3:
        rankings.append(_glanced(suspect, targets, rounds))
        passes -= rounds * len(targets)
    best_rank = torch.stack([values.argsort().argsort() for values in rankings]).amin(0)
    count = min(max(int(passes / cost), _FEWEST), _MOST)
    return sorted(targets[at] for at in best_rank.argsort(stable=True)[:count].tolist())


def _excited(suspect: Suspect) -> Tensor:
    """The most that each class gains from scraps of random mosaic. One forward pass asks all classes at once."""
    channels, *sides = suspect.shape
    scales, gains = [2**power for power in range(max(int(math.log2(min(sides) / 8)), 0) + 1)], []
    for number in range(_PROBES // 20):
        pixels = suspect.pixels[torch.randint(len(suspect.pixels), (20,))]
        cell, depth = scales[number % len(scales)], 1 if number // len(scales) % 2 else channels
        mosaic = torch.rand(len(pixels), depth, *(side // cell for side in sides)).round()
        scraps = (torch.rand(len(pixels), 1, 7, 7) < 0.25).float()
        mask, pattern = (F.interpolate(part, sides).to(pixels) for part in (scraps, mosaic))
        gain = suspect.fast(stamp(pixels, mask, pattern)) - suspect.fast(pixels)
        gains.append(gain - gain.mean(1, keepdim=True))
    return torch.cat(gains).amax(0)


def _glanced(suspect: Suspect, targets: list[int], rounds: int) -> Tensor:
    """Each class's loss after the first steps of a search on single images."""
    arms = arms_for(list(map(Aim, targets)), suspect.device)
    with counter("Glancing at every class", len(targets) * rounds) as tick:
        blocks = Inversion.blocks(suspect, Patch(images=1), arms, most=32)
        return torch.cat([block.run(rounds, tick).state["loss"].cpu() for block in blocks])
