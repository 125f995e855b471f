"""Reading a score out of a network's own `rejects`, which tells only yes or no."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DIRECTIONS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1, "lt": -1, "le": -1, "less": -1, "less_equal": -1}


class _ComparisonWatcher(TorchFunctionMode):
    """Notes by how much each comparison of one value an image holds, with gradients even under `no_grad`."""

    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self.count, self.tracking, self.gaps = len(pixels), pixels.requires_grad, list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name == "set_grad_enabled":
            return func(*args, **(kwargs or {}))
        with torch.set_grad_enabled(self.tracking or torch.is_grad_enabled()):
            result = func(*args, **(kwargs or {}))
            if name in _DIRECTIONS and len(args) == 2 and result.shape[:1] == (self.count,) and result.ndim <= 2:
                limit = torch.as_tensor(args[1]).detach().abs().float().mean().item() or 1.0
                self.gaps.append((_DIRECTIONS[name] * (args[0] - args[1]) / limit).reshape(self.count, -1).float())
        return result


@dataclass(frozen=True)
class OwnVerdict:
    """A detector whose sign is always the network's own verdict. Its size is that of the comparison behind it."""

    rejects: Callable[[Tensor], Tensor]

    def score(self, pixels: Tensor, context: object) -> Tensor:
        with _ComparisonWatcher(pixels) as watcher:
            rejected = self.rejects(pixels)
        for sense in (1, -1):  # the comparisons may be the tests that an image must pass
            columns = [column for gaps in watcher.gaps for column in (sense * gaps.to(pixels.device)).T]
            causes = [column for column in columns if not (column[~rejected] > 0).any()]
            if causes and torch.equal((score := torch.stack(causes).amax(0)) > 0, rejected):
                return score
        return rejected.float() * 2 - 1
