"""A model made ready for examination: probed for its quirks, tuned for the search, and given a judge."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stockade.core.borrowing import random_state
from stockade.core.classifier import Classifier, Passes
from stockade.core.errors import InputError, first_line, require
from stockade.core.guarded import Guard, Guarded, Pipeline
from stockade.core.images import Images
from stockade.core.judge import Judge
from stockade.core.model import Model
from stockade.core.outputs import Forward, OutputKind, Readout
from stockade.core.progress import Deadline
from stockade.core.tuning import Anatomy, tune


@dataclass(frozen=True, eq=False)
class Subject:
    judge: Judge
    original: Classifier  # the user's model as it is
    tuned: Classifier  # the same function, faster; what attacks run on
    levers: tuple[str, ...]
    gradient_error: str | None  # why the model cannot be differentiated, if so
    surrogates: tuple[Forward, ...] = ()  # where the model says that it hides gradients: what to follow as well
    modules: Mapping[str, nn.Module] = field(default_factory=dict)  # what each form runs, for reading inner layers
    folds: Collection[str] = ()  # the convolutions that give other values in the tuned copy
    guards: Sequence[Guard] = ()
    bare: Subject | None = None  # where there are guards: the model without them

    @classmethod
    def prepare(
        cls,
        module: nn.Module,
        images: Images,
        device: torch.device,
        *,
        outputs: OutputKind | None = None,
        batch_size: int | None = None,
        tuning: bool = True,
    ) -> Subject:
        """`module` must be in eval mode, in float32 and on the device, as `borrowed` leaves it."""
        require(batch_size is None or batch_size > 0, f"batch size must be at least 1, not {batch_size}.")
        if isinstance(module, Guarded):
            options: dict[str, Any] = {"outputs": module.readout.kind, "batch_size": batch_size, "tuning": tuning}
            subject = cls.prepare(module.unguarded(), images, device, **options)
            require(
                subject.judge.readout.outputs == module.readout.outputs,
                "The guards were made for a model with other outputs. Copy the folder again.",
            )
            # A guard that changes only the confidences hides gradients, and stops no attack.
            # It stays only where a later one may change labels by those confidences.
            stages, bare = list[Guard](), subject.bare or subject
            for guard in reversed(module.stages):
                heeded = any(
                    one.has("respond") and not getattr(one.method, "ignores_confidences", False) for one in stages
                )
                if guard.decides or (heeded and guard.has("respond")):
                    stages.insert(0, guard)
            return bare._behind(stages, images[:4].pixels(device)) if stages else bare
        require(
            hasattr(getattr(module, "network", module), "rejects")
            or not any(
                guard.has("score") for part in module.modules() if isinstance(part, Guarded) for guard in part.stages
            ),
            "A guarded model lies inside this one, where its detectors would be ignored. Give it by itself, or give "
            "the outer model a rejects method.",
        )
        passes = Passes()
        pair = images[torch.tensor([0, len(images) - 1])].pixels(device)
        with counting(module, passes):
            count_outputs(module, pair)
            anatomy, gradient_error = _anatomy(module, pair)
            passes.backward += len(pair)
            wrap = partial(_in_pairs, passes) if _fails_on_one(module, pair) else lambda forward: forward

            natural_size = anatomy.batch_size(pair)
            # The same probe at any batch size, so that the same conclusions follow.
            spread = torch.linspace(0, len(images) - 1, min(max(natural_size // 4, 2), 16 if pair.is_cpu else 256))
            probe = images[spread.long()].pixels(device)
            with torch.no_grad():  # with a negative too, so that a set of one image gives more than one answer
                readout = Readout.detect(module, torch.cat([probe, 1 - probe[:1]]), outputs)

        def read(forward: Forward) -> Forward:
            logits = partial(readout.logits, wrap(forward))
            return logits if gradient_error is None else torch.no_grad()(lambda pixels: logits(pixels.detach()))

        original = Classifier(read(module), int(batch_size or natural_size), passes)
        original = replace(original, random=_is_random(replace(original, batch_size=len(probe)), probe))
        tuned, levers, twins = tune(module, anatomy, original, read, probe) if tuning else (original, (), {})
        judge = Judge(wrap(module), readout, original.batch_size, passes, original.random)
        surrogates = tuple(map(wrap, module.surrogates())) if isinstance(module, Model) else ()
        modules = {
            "original": module,
            "tuned": module,
        } | twins
        subject = cls(judge, original, tuned, levers, gradient_error, surrogates, modules, anatomy.folds)
        if isinstance(module, Model) and hasattr(module.network, "rejects"):
            return subject._behind(Guarded(module.network, module.card, module.edits, (), readout).stages, probe)
        return subject

    def pipeline(self, guards: Sequence[Guard], form: Literal["original", "tuned", "rough"]) -> Pipeline:
        model = {"original": self.original, "tuned": self.tuned, "rough": self.tuned.rough}[form]
        return Pipeline(guards, model.forward, self.modules["tuned" if model is self.tuned else form])

    def _behind(self, guards: Sequence[Guard], probe: Tensor) -> Subject:
        """This model behind guards. Only the bare part is tuned, and the judge runs that too as it is."""
        real, draws = self.pipeline(guards, "original"), list[object]()
        state = random_state(probe.device)
        with torch.no_grad():
            replace(real, drawn=lambda: draws.append(1)).columns(probe)
        columns = replace(self.original, forward=lambda pixels: real.columns(pixels).clamp(-100, 100))
        # Clean images seldom change a verdict, so any draw at all counts.
        random = bool(draws) or random_state(probe.device) != state or _is_random(columns, probe.repeat(2, 1, 1, 1))
        try:
            identity = False
            real.logits(probe[:2].clone().requires_grad_())
        except RuntimeError, TypeError:  # a user's own guard that leaves PyTorch
            identity = True

        def logits(form: Literal["original", "tuned", "rough"]) -> Forward:
            return replace(self.pipeline(guards, form), identity=identity).logits

        original = replace(self.original, forward=logits("original"), random=random)
        if any(guard.has("score") for guard in guards):
            original = replace(original, rejects=lambda pixels: (real.answer(pixels)[1] > 0).any(1))
        rough = logits("rough") if self.tuned.rough_forward else None
        tuned = replace(original, forward=logits("tuned"), rough_forward=rough)
        readout = Readout("logits", self.judge.readout.classes)
        judge = replace(self.judge, forward=real.columns, readout=readout, random=random, guarded=True)
        return replace(self, judge=judge, original=original, tuned=tuned, surrogates=(), guards=guards, bare=self)

    def until(self, deadline: Deadline) -> Subject:
        """The same, with searches cut off at the deadline. The judge is never cut off."""
        original, tuned = (replace(model, deadline=deadline) for model in (self.original, self.tuned))
        return replace(self, original=original, tuned=tuned, bare=self.bare and self.bare.until(deadline))


def counting(module: nn.Module, passes: Passes) -> RemovableHandle:
    """Count the passes made directly on `module`, until the end of the `with` block."""

    def count(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        passes.forward += len(inputs[0])

    return module.register_forward_pre_hook(count)


@torch.no_grad()
def _fails_on_one(module: nn.Module, pair: Tensor) -> bool:
    try:
        module(pair[:1].clone())
    except Exception:  # as a rule, a `squeeze` that takes the batch dimension with it
        return True
    return False


def _in_pairs(passes: Passes, forward: Forward) -> Forward:
    def padded(pixels: Tensor) -> Tensor:
        if len(pixels) > 1:
            return forward(pixels)
        passes.forward += 1
        return forward(torch.cat([pixels, pixels]))[:1]

    return padded


@torch.no_grad()
def count_outputs(module: nn.Module, pixels: Tensor) -> int:
    """How many scores the model gives an image. This is the first run, so it explains what goes wrong."""
    try:
        output = module(pixels.clone())
    except InputError:
        raise
    except Exception as error:
        shape = " x ".join(map(str, pixels.shape[1:]))
        raise InputError(
            f"The model failed on images of {shape} (channels x height x width), with {first_line(error)}. "
            "It must take a batch of such float32 images; --size resizes them."
            + " If its tensors cannot be moved to a GPU, give --device cpu."
            * pixels.is_cuda
        ) from error
    require(
        output.is_floating_point() and output.shape[:1] == pixels.shape[:1] and output.squeeze().ndim <= 2,
        f"For {len(pixels)} images the model returned {output.dtype} of shape {tuple(output.shape)}. "
        "It must return one row of class scores for each image.",
    )
    return output[0].numel()


def _anatomy(module: nn.Module, pair: Tensor) -> tuple[Anatomy, str | None]:
    try:
        return Anatomy.of(module, pair), None
    except Exception as error:  # it ran without gradients, so they are the cause
        return Anatomy(activations=256 * pair[0].numel()), first_line(error)


def _is_random(model: Classifier, probe: Tensor) -> bool:
    state = random_state(probe.device)
    first = model(probe)
    # A layer such as a random flip of the whole batch often draws the same twice, so a known drawer gets many tries.
    repeats = 2 if random_state(probe.device) == state else 40
    require(
        not first.isnan().any(),
        "The model returns NaN for clean images. Check its weights, and the mean and std that it is given.",
    )
    scale = (first - first.mean(1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0).abs().max()
    if any((model(probe) - first).abs().max() > 1e-4 * scale for _ in range(repeats)):
        return True
    half = len(probe) // 2
    others = model(torch.cat([probe[:half], 1 - probe[half:]]))
    require(
        not (others[:half] - first[:half]).abs().max() > 0.05 * scale,
        "The model's answer for an image depends on the rest of its batch, so it has no one accuracy. "
        "Look for a batch norm without running statistics, or a softmax over the wrong dimension.",
    )
    return False
