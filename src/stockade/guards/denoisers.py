"""Purifiers that are networks from image to image."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.attacks.ascent import ascend
from stockade.attacks.pgd import fixed_steps
from stockade.core.classifier import Classifier, with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.model import Model
from stockade.core.threats import per_image
from stockade.guards.lesson import Lesson
from stockade.guards.networks import Autoencoder, NoiseRemover, convolutions
from stockade.training.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Learned:
    """A purifier that is its own training objective. `batch.prepared` has the lesson."""

    epochs: int | None = None  # by default, enough for `usual_steps`
    usual_steps: ClassVar = 500

    def __post_init__(self) -> None:
        require_positive(self, "epochs")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        raise NotImplementedError

    def craft(self, model: nn.Module, batch: Batch) -> Any:
        return batch.clean

    def loss(self, model: Any, batch: Batch, crafted: Any) -> Tensor:
        raise NotImplementedError

    def fit(self, lesson: Lesson) -> State:
        layout = {"shape": list(lesson.raw.shape)}
        net, epochs = self.network(layout, lesson.model), self.epochs or lesson.epochs_for(self.usual_steps)
        return State(layout, lesson.train(net, _Taught(self), epochs, prepared={"lesson": lesson}))

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        return context.state.net(pixels)


@dataclass(frozen=True)
class _Taught:
    """To a guard, `score` would mean a detector."""

    method: Learned

    def craft(self, model: nn.Module, batch: Batch) -> Any:
        return self.method.craft(model, batch)

    def score(self, model: nn.Module, batch: Batch, crafted: Any) -> Tensor:
        return self.method.loss(model, batch, crafted)


def attacked_at_random(victim: Classifier, batch: Batch, steps: int) -> Tensor:
    """Examples of all sizes up to the budget. About a quarter of the images stay clean."""
    rule = fixed_steps(batch.threat.eps / steps)
    points = ascend(victim, batch, batch.clean, batch.attack_loss, rule, steps, keep="last").point
    return batch.clean.lerp(points, per_image((2 * batch.noise.uniform() - 0.5).clamp(0, 1), points))


@dataclass(frozen=True, kw_only=True)
class Hgd(Learned):
    """A U-Net learns to take away the noise that matters to the model, from FGSM and BIM examples.

    `guide` says where the result must match the clean image's, in L1: in the logits, the last feature map or the
    pixels. With "class" it must only get the label. Liao et al. 2018.
    """

    guide: Literal["logits", "features", "pixels", "class"] = "logits"

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return NoiseRemover(layout["shape"][0])

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return attacked_at_random(batch.prepared["lesson"].fast, batch, steps=int(torch.randint(1, 4, ())))

    def loss(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        lesson, cleaned = batch.prepared["lesson"], model(crafted)
        if self.guide == "class":
            return batch.cross_entropy(lesson.fast.forward(cleaned)).mean()

        def seen(pixels: Tensor) -> Tensor:
            if self.guide == "features":
                return lesson.tap.read(lesson.front.module, pixels, lesson.front.forward).map
            return lesson.fast.forward(pixels) if self.guide == "logits" else pixels

        return F.l1_loss(seen(cleaned), seen(batch.clean).detach())


@dataclass(frozen=True, kw_only=True)
class MagnetReformer(Learned):
    """An autoencoder, trained to recover clean images from Gaussian noise: by default 0.1 for grey, 0.025 for colour.

    It has 16 channels and leaky ReLUs, since the paper's 3 with sigmoids need very long runs. Meng and Chen 2017.
    """

    noise: float | None = None
    usual_steps: ClassVar = 1000

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "noise")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return Autoencoder(layout["shape"][0], (16, 16), stride=1)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        size = self.noise or (0.1 if batch.clean.shape[1] == 1 else 0.025)
        return (batch.clean + size * torch.randn_like(batch.clean)).clamp_(0, 1)

    def loss(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return F.mse_loss(model(crafted), batch.clean)


@dataclass(frozen=True, kw_only=True)
class ComDefend(Learned):
    """Compress each pixel to 12 bits (4 for grey) with one network, and rebuild the image with another.

    In training the code is sigmoid(e + N(0, s^2)), with s rising from 1 to `noise`, which forces it towards 0 and 1.
    In use it is e > 0. `full` takes the paper's nine layers a side for our three. Jia et al. 2019.
    """

    noise: float = 20.0
    full: bool = False
    usual_steps: ClassVar = 800

    def __post_init__(self) -> None:
        require_positive(self, "epochs")
        require(self.noise >= 1, f"comdefend: noise must be at least 1, not {self.noise}.")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        channels, hidden = layout["shape"][0], (16, 32, 64, 128, 256, 128, 64, 32) if self.full else (16, 32)
        widths = channels, *hidden, 4 * channels
        return nn.ModuleList([convolutions(widths, nn.ELU), convolutions(widths[::-1], nn.ELU)])

    def loss(self, model: Any, batch: Batch, crafted: Tensor) -> Tensor:
        signal = self._signal(model, crafted)
        code = (signal + self.noise ** min(2 * batch.done, 1) * torch.randn_like(signal)).sigmoid()
        return F.mse_loss(model[1](code - 0.5).sigmoid(), crafted) + 1e-4 * code.square().mean()

    def code(self, pixels: Tensor, context: Context) -> Tensor:
        signal = self._signal(context.state.net, pixels)
        return with_gradient_of((signal > 0).float(), (signal / self.noise).sigmoid())

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        return context.state.net[1](self.code(pixels, context) - 0.5).sigmoid()

    def _signal(self, net: Any, pixels: Tensor) -> Tensor:
        return self.noise * net[0](4 * pixels - 2)  # on the noise's scale, which Adam would take long to reach
