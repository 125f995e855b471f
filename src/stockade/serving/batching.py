"""Running the requests that wait as one batch, in the one thread that owns the model and the guards' state."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from stockade.extraction.watching import REJECTED
from stockade.serving.protocol import Refusal, expect
from stockade.serving.state import Watch, log

Answer = tuple[Tensor, Tensor]  # probabilities and labels


class _Job(NamedTuple):
    client: str
    images: Tensor
    future: Future[Answer]


class Batcher:
    """`model` maps pixels to probabilities and rejections. The app bounds how many requests wait."""

    def __init__(
        self, model: Callable[[Tensor], tuple[Tensor, Tensor]], device: torch.device, size: int, watch: Watch | None
    ) -> None:
        self.model, self.device, self.size, self.watch = model, device, size, watch
        self.waiting, self.ready = queue.SimpleQueue[_Job](), True
        # Once it has freed so large a block, glibc keeps a pass's memory for the next, and page faults cease.
        torch.empty(31 * 2**20, dtype=torch.uint8)

    def submit(self, client: str, images: Tensor) -> Future[Answer]:
        job = _Job(client, images, Future())
        self.waiting.put(job)
        return job.future

    def step(self, patience: float) -> None:
        """Answer whatever is there. Nothing waits for company, so a lone request is never delayed."""
        jobs = list[_Job]()
        with suppress(queue.Empty):
            while sum(len(job.images) for job in jobs) < self.size:
                job = self.waiting.get(not jobs, patience)
                jobs += [job] * job.future.set_running_or_notify_cancel()
        # While the disk fails, all are refused alike. Otherwise the refusals would show which queries are marked.
        results = self._answer(jobs) if self._saved() and jobs else []
        if not (results and self._saved()):
            results = [Refusal(503, "The server cannot write to its disk. Try again later.") for _ in jobs]
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, Refusal):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)

    def _answer(self, jobs: list[_Job]) -> list[Answer | Refusal]:
        parts = [job.images / 255 if job.images.dtype == torch.uint8 else job.images for job in jobs]
        try:
            with torch.no_grad():
                whole = self.model(torch.cat(parts).to(self.device))
            answers, rejections = (tensor.detach().cpu().split(list(map(len, parts))) for tensor in whole)
        except Exception:
            if len(jobs) == 1:
                return [_failure(jobs[0].client)]
            return [result for job in jobs for result in self._answer([job])]  # one request must not fail the others
        return [self._finish(job.client, *own) for job, *own in zip(jobs, parts, answers, rejections, strict=True)]

    def _finish(self, client: str, pixels: Tensor, answers: Tensor, rejected: Tensor) -> Answer | Refusal:
        try:
            answers = answers.float().masked_fill(rejected[:, None], 0)
            expect(answers.isfinite().all(), "The model has no answer for one of these images.", 422)
            labels = answers.argmax(1).masked_fill(rejected, REJECTED)
            if self.watch:
                self.watch.see(client, pixels, labels)
        except Refusal as refusal:
            return refusal
        except Exception:
            return _failure(client)
        return answers, labels

    def _saved(self) -> bool:
        try:
            if self.watch:
                self.watch.evidence.save()
        except OSError as error:
            if self.ready:
                log.error("Evidence cannot be written (%s). Nothing is answered until it can.", error.strerror)
            self.ready = False
        else:
            if not self.ready:
                log.warning("The evidence is written, and requests are answered again.")
            self.ready = True
        return self.ready


def _failure(client: str) -> Refusal:
    log.exception("A request from %s failed.", client)
    return Refusal(500, "The model or a guard failed on this request. The server's log says why.")
