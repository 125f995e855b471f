"""Using the caller's model and random state, and handing both back as they were."""

import copy
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from stockade.core.errors import InputError, first_line


def choose_device(device: str | torch.device | None) -> torch.device:
    """The named device, or else a CUDA GPU if there is one. Under `torchrun`, each process takes its own."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use device {device} ({first_line(error)}). Try --device cpu.") from error
    if chosen.type not in ("cpu", "cuda"):
        raise InputError(f"Device {device} is not supported. Use cpu or cuda.")
    return chosen


def random_state(device: torch.device) -> bytes:
    """A snapshot of the global generators, for telling whether anything drew from them."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps(([state.numpy() for state in states], np.random.get_state(), random.getstate()))


def reseed(seed: int, device: torch.device) -> None:
    """Seed every global generator that a model's own random layers may draw from."""
    torch.default_generator.manual_seed(seed % 2**63)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed % 2**63)


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """Whatever torch draws inside, it draws again afterwards."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Seeded random state, gradients on and true float32, whatever the caller had set."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if "torch._dynamo" in sys.modules:  # a compiled model would compile again for each batch size
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        stack.enter_context(same_draws(device))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        reseed(seed, device)

        # cuDNN's default keeps only 10 bits. Its older switch must agree with the newer ones, or reading it raises.
        backends: Any = torch.backends
        cudnn = backends.cudnn
        switches = cudnn.conv, cudnn.rnn, backends.mkldnn.conv, backends.mkldnn.matmul, backends.cuda.matmul
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
        cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        for name, value in ("deterministic", True), ("benchmark", False):  # or a seed would not repeat a run on a GPU
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        yield


def copy_of[Module: nn.Module](module: Module, shared: dict[int, Any] | None = None) -> Module:
    """A deep copy, even of layers that cache a computed weight. `shared` gives stand-ins for objects, by id."""
    cached = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor))
    stand_ins = {id(value): value.detach() for value in cached if not value.is_leaf} | (shared or {})
    with torch.no_grad():  # or a scripted module's weights would be copied as results of a computation
        return copy.deepcopy(module, stand_ins)


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first. It calls `train`, since some layers do more there than set a flag."""
    for layer, training in modes:
        if layer.training != training:
            with suppress(NotImplementedError):  # an exported program has its mode built in
                layer.train(training)
            layer.training = training


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own mode again."""
    modes = [(layer, layer.training) for layer in module.modules() if hasattr(layer, "training")]
    try:
        _set_modes([(layer, False) for layer, _ in modes])
        yield
    finally:
        _set_modes(modes)


def in_eval_mode(module: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    def forward(pixels: torch.Tensor) -> torch.Tensor:
        with evaluating(module):
            return module(pixels)

    return forward


def unwrapped(network: nn.Module) -> nn.Module:
    """Without any wrappers for parallel or compiled running, whose names saved weights lack."""
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(network, "_orig_mod"):
        (network,) = network.children()
    return network


@contextmanager
def borrowed[Module: nn.Module](module: Module, device: torch.device) -> Iterator[Module]:
    """The module in eval mode, in float32 and on the device: itself where possible, or else a copy."""
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    fits = all(
        tensor.device == device
        and not tensor.is_inference()
        and (tensor.dtype == torch.float32 or not tensor.is_floating_point())
        for tensor in chain(module.parameters(), module.buffers())
    )
    try:
        with evaluating(module):
            yield module if fits else copy_of(module).to(device).float()
    finally:
        # Some layers, such as quantisation observers, update their buffers even in eval mode.
        for layer, name, buffer, values in buffers:
            if getattr(layer, name) is not buffer:
                setattr(layer, name, buffer)
            if not torch.equal(buffer, values):
                buffer.data = values


def afresh[Module: nn.Module](model: Module) -> Module:
    """With nothing left of its weights."""
    for layer in model.modules():
        resettable: Any = layer
        if hasattr(layer, "reset_parameters"):
            resettable.reset_parameters()
        else:  # such as a transformer's positions, or a layer's scale
            for weight in layer.parameters(recurse=False):
                nn.init.trunc_normal_(weight, std=0.02)
    return model
