"""The one way to find and read a network's inner features."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stockade.core.borrowing import evaluating
from stockade.core.outputs import Forward


class Site(NamedTuple):
    """A layer that runs once, and what it takes and gives for one image."""

    name: str  # as in `named_modules`
    layer: nn.Module
    takes: tuple[int, ...]
    shape: tuple[int, ...]
    tensor: int  # the same for sites that give the very same tensor
    rectified: bool  # never negative, as after a ReLU
    on_trunk: bool  # every path from the pixels to the logits passes through it


@contextmanager
def rewriting(changes: Mapping[Any, Callable[[Any], Any]]) -> Iterator[None]:
    """Pass each layer's output through a function. One that returns None only looks."""
    with ExitStack() as hooks:
        for layer, change in changes.items():
            hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output, change=change: change(output)))
        yield


@contextmanager
def capturing(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """The layers' outputs, in the order they are made. The network goes on with copies, which it may overwrite."""
    outputs: list[Tensor] = []

    def keep(output: Tensor) -> Tensor:
        outputs.append(output)
        return output.clone()

    with rewriting(dict.fromkeys(layers, keep)):
        yield outputs


class _Reached(Exception):
    pass


def up_to(forward: Forward, layer: nn.Module, pixels: Tensor) -> Tensor:
    """The layer's output, without running what comes after it."""

    def stop(output: Tensor) -> None:
        raise _Reached(output)

    try:
        with rewriting({layer: stop}):
            forward(pixels)
    except _Reached as reached:
        return reached.args[0]
    raise AssertionError("the layer never ran")


def find_sites(model: nn.Module, pixels: Tensor) -> list[Site]:
    """The sites in the order they finish, so a block comes after its parts. It watches one pass, and never traces."""
    seen: list[tuple[Site, Any]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and (node := output.grad_fn) is not None:
            takes = tuple(getattr(inputs[0], "shape", ())[1:]) if inputs else ()
            site = Site(name, layer, takes, tuple(output.shape[1:]), id(node), bool((output >= 0).all()), False)
            seen.append((site, node))

    with evaluating(model), ExitStack() as hooks, torch.enable_grad():
        for name, layer in model.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        source = pixels.detach().requires_grad_().clone()
        root = model(source.clone()).grad_fn
    calls = Counter(site.name for site, _ in seen)
    return [
        site._replace(on_trunk=is_on_trunk(node, source.grad_fn, root)) for site, node in seen if calls[site.name] == 1
    ]


def convolutional(model: nn.Module, sites: Sequence[Site]) -> list[Site]:
    """The sites that give a C x H x W map. Transformers have other tensors of three dimensions."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    # Maps that were joined have a width that only their readers know.
    widths = {layer.out_channels for layer in convolutions} | {layer.in_channels for layer in convolutions[1:]}
    widths |= {layer.num_features for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)}
    return [site for site in sites if len(site.shape) == 3 and site.shape[0] in widths]


def last_linear(sites: Sequence[Site]) -> Site | None:
    """The head, whose input is the last hidden layer."""
    return next((site for site in sites[::-1] if isinstance(site.layer, nn.Linear) and len(site.takes) == 1), None)


def stage_ends(sites: Sequence[Site]) -> list[Site]:
    """The last site on the trunk at each resolution, and then at each width of any flat layers."""
    return list({site.shape[-2:]: site for site in sites if site.on_trunk}.values())


def is_on_trunk(node: Any, source: Any, root: Any) -> bool:
    """Whether all paths through an autograd graph, of which there are some, pass this node."""
    return not _reaches(root, source, node) and _reaches(root, source, None)


def _reaches(root: Any, goal: Any, avoiding: Any) -> bool:
    visited, waiting = {None, avoiding}, [root]
    while waiting:
        node = waiting.pop()
        if node is goal:
            return True
        if node not in visited:
            visited.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False
