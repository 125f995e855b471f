"""The processes that share one job under `torchrun`. A lone process is the case of one rank."""

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stockade.core.errors import InputError, require


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share[Value](self, value: Value, source: int = 0) -> Value:
        """The source's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]

    def gather[Value](self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def once[Value](self, work: Callable[[], Value]) -> Value:
        """Run `work` on the first rank alone. All get its result, or its InputError."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = work()
            except InputError as error:
                outcome = error
        outcome = self.share(outcome)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    @torch.no_grad()
    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.div_(self.size).split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def require_same(self, settings: dict[str, Any]) -> None:
        everyones = self.gather(settings)
        differing = [name for name in settings if any(other.get(name) != settings[name] for other in everyones)]
        require(not differing, f"The processes differ in {', '.join(differing)}. Give each the same files and options.")


def current_ranks() -> Ranks:
    """The ranks that `torchrun` started.

    A program that has set up a process group of its own may call us from only some of its ranks, so there each
    call works alone.
    """
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if not launched or (dist.is_initialized() and not _join.cache_info().currsize):
        return Ranks()
    return _join()


def require_one_process(command: str) -> None:
    require(current_ranks().size == 1, f"{command} runs in one process. Start it without torchrun.")


@functools.cache
def _join() -> Ranks:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(days=1))  # one shard of an audit can far outlast another
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return Ranks(dist.get_rank(), dist.get_world_size())
