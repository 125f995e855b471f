"""A watermark in the pictures that an image-to-image model gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.borrowing import choose_device, copy_of, evaluating, isolated
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError, require, require_positive
from stockade.core.images import Images
from stockade.core.keys import Key
from stockade.core.model import digest_of
from stockade.guards.networks import NoiseRemover, convolutions
from stockade.ownership.evidence import Evidence, ranked
from stockade.ownership.patterns import enlarged
from stockade.ownership.roles import Secret
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.recipe import Recipe

_FAINT = 0.03  # the mark's strength at the start, so that the extractor has something to learn from


def correlation(drawn: Tensor, mark: Tensor) -> Tensor:
    """Each picture's, with both means removed. A flat one, with under a fifth of the mark's contrast, has 0."""
    drawn, mark = (one.flatten(1) - one.flatten(1).mean(1, keepdim=True) for one in (drawn, mark))
    return F.cosine_similarity(drawn, mark) * (drawn.std(1) > mark.std() / 5)


def _mark(key: Key, size: Sequence[int]) -> Tensor:
    """8 x 8 cells, or 4 x 4 in a small picture. Half of them are black."""
    side = 8 if min(size) >= 48 else 4
    return enlarged((key.order("mark", side * side) % 2).view(1, 1, side, side).float(), *size)


class Hider(nn.Module):
    def __init__(self, channels: int, mark: Tensor) -> None:
        super().__init__()
        self.net = NoiseRemover(channels + 1, (16, 16))
        # On a chequered carrier, which a convolution would take long to invent.
        rows, columns = (torch.arange(side, device=mark.device) for side in mark.shape[2:])
        self.register_buffer("mark", (1 - mark) * (1 - 2 * ((rows[:, None] + columns) % 2)))

    def forward(self, pictures: Tensor) -> Tensor:
        mark = self.get_buffer("mark").expand(len(pictures), -1, -1, -1)
        return self.net(torch.cat([pictures + _FAINT * mark, mark], 1))[:, :-1]


class Extractor(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.net = convolutions((2 * channels, 16, 16, 1), nn.LeakyReLU)

    def forward(self, pictures: Tensor) -> Tensor:
        detail = pictures - F.avg_pool2d(pictures, 3, 1, 1, count_include_pad=False)
        return self.net(torch.cat([pictures - 0.5, 16 * detail], 1))


class _StandIn(nn.Module):
    """A small copy. Its offsets tell it where it is in the picture, as a deep network's wide view would."""

    def __init__(self, channels: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.net, self.offsets = convolutions((channels, 16, 16, shape[0])), nn.Parameter(torch.zeros(*shape))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images) + self.offsets


@dataclass(frozen=True, eq=False)
class _Fitting:
    """The objective of any loss of the network and the positions of a batch."""

    loss: Callable[[Tensor], Tensor]

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.positions

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return self.loss(crafted)


@torch.no_grad()
def _pictures(model: nn.Module, inputs: Tensor) -> Tensor:
    require(
        isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_floating_point() and len(inputs) >= 2,
        "output-watermark needs at least 2 input images, as one NCHW float tensor.",
    )
    with evaluating(model):
        pictures = Classifier(model, 32)(inputs)
    require(
        pictures.ndim == 4 and pictures.min() >= -0.1 and pictures.max() <= 1.1,
        "output-watermark needs a model that gives NCHW pictures in [0, 1]. For a classifier, use stockade.mark.",
    )
    return pictures


@dataclass(frozen=True, kw_only=True)
class OutputWatermark:
    """Hide a keyed picture in each output of an image-to-image model, where a copy trained on them learns it too.

    A U-Net hides it and a second network draws it out, and draws a blank from unmarked pictures. That one then also
    learns from two stand-in copies, one marked and one not. The statistic is the correlation with the mark, and a
    p-value needs reference models. Python only: see `embed` and `verify`. Zhang et al. 2020.
    """

    steps: int = 1000
    rate: float = 0.01
    fidelity: float = 50.0  # the weight of the served picture's error. At the paper's 1 a short run leaves it visible

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rate", "fidelity")

    def embed(
        self, model: nn.Module, inputs: Tensor, *, seed: int = 0, device: str | torch.device | None = None
    ) -> tuple[nn.Module, Secret]:
        """The model to serve, on the CPU, and what `verify` needs. The hider holds the mark, so keep it private."""
        device, key = choose_device(device), Key.fresh()
        with isolated(seed, device):
            model = copy_of(model).to(device).eval()
            clean = _pictures(model, inputs := torch.as_tensor(inputs).to(device))
            channels, *size = clean.shape[1:]
            given, mark = F.interpolate(inputs, size, mode="bilinear"), _mark(key, size).to(device)
            hider, extractor = Hider(channels, mark).to(device), Extractor(channels).to(device)
            blanks = [clean, given] if given.shape == clean.shape else [clean]

            def drawing(marked: list[Tensor], unmarked: list[Tensor]) -> Tensor:
                drawn = extractor(torch.cat([*marked, *unmarked])).split(len(marked[0]))
                errors = [(one - mark).square().mean() + one.var(0).mean() for one in drawn[: len(marked)]]
                return torch.stack([*errors, *((one - 1).square().mean() for one in drawn[len(marked) :])]).sum()

            def hiding(rows: Tensor) -> Tensor:
                served = hider(clean[rows])
                return self.fidelity * F.mse_loss(served, clean[rows]) + drawing([served], [b[rows] for b in blanks])

            self._fit(nn.ModuleList([hider, extractor]), hiding, clean, self.steps)
            served = _pictures(hider, clean)
            marked, unmarked = [served, self._stand_in(given, served)], [*blanks, self._stand_in(given, clean)]
            self._fit(
                extractor,
                lambda rows: drawing([one[rows] for one in marked], [one[rows] for one in unmarked]),
                clean,
                self.steps // 4 + 1,
            )
        whole, tensors = nn.Sequential(model, hider).cpu().eval(), dict(extractor.cpu().state_dict())
        shape, digest = (channels, *size), digest_of([], whole)
        return whole, Secret(method=self, key=key, shape=shape, classes=0, tensors=tensors, weights_sha256=digest)

    def verify(
        self, suspect: nn.Module, inputs: Tensor, secret: Secret, references: Sequence[nn.Module] = ()
    ) -> Evidence:
        """Some of the `references` should be marked with other keys. Each model must be on the inputs' device."""
        extractor, mark = Extractor(secret.shape[0]), _mark(secret.key, secret.shape[1:])
        try:
            extractor.load_state_dict(secret.tensors)
        except RuntimeError as error:
            raise InputError("This is no key of output-watermark. Give the one that embed returned.") from error

        def read(model: nn.Module) -> Evidence:
            pictures = _pictures(model, inputs).cpu()
            require(pictures.shape[1:] == secret.shape, f"The mark lies in pictures of shape {secret.shape} only.")
            value = correlation(Classifier(extractor, 32)(pictures), mark).mean().item()
            return Evidence(statistic="correlation with the mark", value=value)

        return ranked(read(suspect), list(map(read, references)), "reference-models") if references else read(suspect)

    def _stand_in(self, given: Tensor, wanted: Tensor) -> Tensor:
        """The pictures of a small copy that has learned these pairs."""
        copy = _StandIn(given.shape[1], wanted.shape[1:]).to(given.device)
        self._fit(copy, lambda rows: F.mse_loss(copy(given[rows]), wanted[rows]), given, self.steps // 2 + 1)
        return Classifier(copy, 32)(given).clamp(0, 1)

    def _fit(self, network: nn.Module, loss: Callable[[Tensor], Tensor], pictures: Tensor, steps: int) -> None:
        recipe = Recipe(
            batch_size=16, optimiser="adam", rate=self.rate, schedule="cosine", weight_decay=0, augment=False
        )
        places = Images.of(torch.zeros(len(pictures), 1, 1, 1), torch.zeros(len(pictures), dtype=torch.long))
        course = Course(
            images=places, classes=1, objective=_Fitting(loss), recipe=recipe, device=pictures.device, budget=steps
        )
        if (history := fit(network, course, "Marking")).remedy:
            raise InputError(f"{history.stopped} Give the method a lower rate=.")
