"""The tuned copy of a model: the same function, faster. Search on the copy; judge on the original."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.borrowing import copy_of, evaluating, same_draws
from stockade.core.classifier import Classifier, Slope
from stockade.core.layers import Affine, Convolution, Dense
from stockade.core.outputs import Forward, Readout


@dataclass
class Anatomy:
    """What one pass through a model shows. Layers are named as in `named_modules`."""

    activations: int = 0  # values computed for one image
    multiply_adds: int = 0
    folds: dict[str, str] = field(default_factory=dict)  # each convolution that feeds only a batch norm, and that norm
    head: str | None = None  # the last linear layer to run

    @classmethod
    def of(cls, module: nn.Module, image: Tensor) -> Anatomy:
        anatomy, calls = cls(), Counter[str]()
        makers: dict[Any, str] = {}  # autograd node: the convolution that made it
        takers: dict[Any, str] = {}

        def note(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if not isinstance(output, Tensor):
                return
            calls[name] += 1
            anatomy.activations += output.numel() // len(image)
            if isinstance(layer, nn.Conv2d | nn.Linear):
                anatomy.multiply_adds += output.numel() // len(image) * layer.weight[0].numel()
            if isinstance(layer, nn.Linear):
                anatomy.head = name
            elif type(layer) is nn.Conv2d and output.grad_fn:
                makers[output.grad_fn] = name
            elif _is_frozen_norm(layer):
                takers[inputs[0].grad_fn] = name

        with ExitStack() as hooks:
            for name, layer in module.named_modules():
                if not any(True for _ in layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            image = image.clone().requires_grad_()
            output = module(image.clone())
        uses = _uses(output.grad_fn)
        if output.requires_grad:  # so that a model which cannot be differentiated fails here, not in a search
            torch.autograd.grad(output.sum(), image, allow_unused=True)
        anatomy.folds = {
            conv: takers[node]
            for node, conv in makers.items()
            if node in takers and uses[node] == calls[conv] == calls[takers[node]] == 1
        }
        return anatomy

    @property
    def heavy(self) -> bool:
        """Below this, bfloat16 gains too little to pay for its noise, and timings are all jitter."""
        return self.multiply_adds >= 4_000_000

    def batch_size(self, image: Tensor) -> int:
        """On a CPU, about as many images as keep a pass in cache. On a GPU, about 2 GiB of activations."""
        values = max(self.activations, 8 * image[0].numel())
        budget, least, most = (2**24, 2, 256) if image.is_cpu else (2**29, 8, 4096)
        return min(max(2 ** round(math.log2(budget / values)), least), most)


def _is_frozen_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.BatchNorm2d and layer.running_mean is not None and not layer.training


def _uses(root: Any) -> Counter[Any]:
    """How many operations read each node of an autograd graph."""
    uses, waiting = Counter[Any](), [root] if root else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            uses[node] += 1
            if node is not None and uses[node] == 1:
                waiting.append(node)
    return uses


class _ViewAsReshape(TorchFunctionMode):
    """`view` raises on a channels-last feature map, where `reshape` gives what the author meant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


@contextmanager
def levers(device: torch.device, dtype: torch.dtype, reshape: bool) -> Iterator[None]:
    """Run passes in this precision and, with `reshape`, let them call `view` on channels-last tensors."""
    with ExitStack() as modes:
        if dtype != torch.float32:  # its cache would go on serving weights that have since changed
            modes.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        if reshape:
            modes.enter_context(_ViewAsReshape())
        yield


class TunedCopy:
    """A frozen copy in eval mode, with batch norms folded and channels last. It shares the weights that it can."""

    def __init__(self, module: nn.Module, anatomy: Anatomy, dtype: torch.dtype, reshape: bool = False) -> None:
        shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in module.parameters()}
        self.module, self.anatomy, self.dtype, self.reshape = module, anatomy, dtype, reshape
        with evaluating(module):
            self.twin = copy_of(module, shared)
        self.layers = dict(self.twin.named_modules())
        self.replaceable = {name: layer for name, layer in self.layers.items() if "forward" not in vars(layer)}
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Catch up with the module, after a training step."""
        for weight, source in zip(self.twin.parameters(), self.module.parameters(), strict=True):
            weight.data = source.data
        for mine, theirs in zip(self.twin.buffers(), self.module.buffers(), strict=True):
            mine.data = theirs.clone()
        # Only `forward` is replaced, so code that reads a layer's attributes still finds them.
        folded = set[nn.Module]()
        for name, layer in self.replaceable.items():
            if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
                norm: Any = self.layers.get(self.anatomy.folds.get(name, "."))
                vars(layer)["forward"] = Convolution(layer, norm, self.dtype)
                if norm is not None:
                    norm.forward = _unchanged
                    folded.add(norm)
            elif isinstance(layer, nn.BatchNorm2d) and _is_frozen_norm(layer) and layer not in folded:
                vars(layer)["forward"] = Affine(layer)
            elif type(layer) is nn.Linear and self.dtype != torch.float32:
                # Logits in bfloat16 would be too coarse to rank nearby points.
                vars(layer)["forward"] = Dense(layer, torch.float32 if name == self.anatomy.head else self.dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        with levers(pixels.device, self.dtype, self.reshape):
            return self.twin(pixels)


def _unchanged(features: Tensor) -> Tensor:
    return features


def tune(
    module: nn.Module, anatomy: Anatomy, original: Classifier, read: Callable[[Forward], Forward], probe: Tensor
) -> tuple[Classifier, tuple[str, ...], dict[str, nn.Module]]:
    """The fastest classifier that agrees with `original` on the probe, the levers it uses, and the copies it runs.

    `read` turns a module's forward pass into one that gives logits.
    """
    heavy = anatomy.heavy
    expected, seconds = _trial(original, probe, heavy)

    def attempt(dtype: torch.dtype, logit_error: float, alignment: float) -> tuple[Classifier, float, nn.Module] | None:
        for reshape in (False, True):
            try:
                copy = TunedCopy(module, anatomy, dtype, reshape)
                candidate = replace(original, forward=read(copy))
                found, taken = _trial(candidate, probe, heavy)
            except Exception:  # any model may reject any lever; the original always works
                continue
            # A lever gets the benefit of a near tie, so that jitter does not change the choice from run to run.
            good = agrees(found, expected, logit_error, alignment) and taken <= 1.3 * seconds
            return (candidate, taken, copy.twin) if good else None
        return None

    tuned, used, twins = original, list[str](), dict[str, nn.Module]()
    if exact := attempt(torch.float32, 1e-4, 0.99):
        tuned, seconds, twins["tuned"] = exact
        used += ["channels last", "folded batch norm"] if anatomy.folds else ["channels last"]
    # An undefended network's gradient is so chaotic that any rounding turns it by 30 degrees, and it still serves.
    if heavy and may_gain_from_bfloat16(probe.device) and (rough := attempt(torch.bfloat16, 0.05, 0.7)):
        return replace(tuned, rough_forward=rough[0].forward), (*used, "bfloat16"), twins | {"rough": rough[2]}
    return tuned, tuple(used), twins


def may_gain_from_bfloat16(device: torch.device) -> bool:
    """An x86 processor without AVX-512 emulates it over ten times slower, and even a trial would be costly."""
    return device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX2"


def _trial(model: Classifier, probe: Tensor, timed: bool) -> tuple[Slope, float]:
    """One pass and, if `timed`, its seconds: the best of three, or of fewer where they are long enough to trust."""
    timings = list[float]()
    while not timings or (timed and len(timings) < 3 and sum(timings) < 0.4):
        start = time.perf_counter()
        with same_draws(probe.device):  # a random model draws alike every time
            slope = model.slope(probe, lambda logits, _: logits[:, 1] - logits[:, 0])
        slope.gradient.sum().item()  # waits for a GPU
        timings.append(time.perf_counter() - start)
    return slope, min(timings) if timed else 0.0


def agrees(found: Slope, expected: Slope, logit_error: float, alignment: float) -> bool:
    spread = (expected.logits.amax(1) - expected.logits.amin(1)).max()
    if not (found.logits - expected.logits).abs().max() <= logit_error * spread:
        return False
    if not expected.gradient.any():
        return True
    gradients = found.gradient.double().flatten(), expected.gradient.double().flatten()
    return bool(F.cosine_similarity(*gradients, dim=0, eps=1e-200) >= alignment)


class LazyCopy:
    """The roughest tuned copy of a model that users hold. It is made on first use, and again if the model changes."""

    def __init__(self) -> None:
        self.made: dict[object, Forward] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LazyCopy, ()  # a copy of the model makes its own

    def of(self, model: Callable[[], nn.Module], readout: Readout, network: nn.Module, pixels: Tensor) -> Forward:
        inert = any(weight.is_inference() for weight in network.parameters())  # made under inference_mode
        weights = tuple((weight.data_ptr(), inert or weight._version) for weight in network.parameters())
        if (key := (pixels.shape[1:], pixels.device, weights)) not in self.made:
            # Not the caller's images, or the first query would decide every later answer.
            probe = torch.rand(8, *pixels.shape[1:], generator=torch.Generator().manual_seed(0)).to(pixels)
            with evaluating(module := copy_of(model()) if inert else model()), torch.enable_grad():
                original = Classifier(partial(readout.logits, module), len(probe))
                anatomy = Anatomy.of(module, probe[:2])
                tuned = tune(module, anatomy, original, lambda forward: partial(readout.logits, forward), probe)[0]
            self.made = {key: tuned.rough.forward}
        return self.made[key]
