"""What the attacker may change: a ball around each image, cut off at the pixel range [0, 1]."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.core.errors import InputError, require
from stockade.core.noise import Noise
from stockade.core.numbers import format_eps, parse_number

TINY = torch.finfo(torch.float32).tiny


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def unit(vectors: Tensor, order: float) -> Tensor:
    """Each image scaled to norm 1, or left at 0."""
    # Scaling by the largest entry first keeps the squares of a faint gradient from underflowing.
    vectors = vectors / per_image(vectors.flatten(1).abs().amax(1).clamp_min(TINY), vectors)
    return vectors / per_image(torch.linalg.vector_norm(vectors.flatten(1), order, dim=1).clamp_min(1), vectors)


def noisy(clean: Tensor, noise: Noise, spread: float) -> Tensor:
    """Uniform noise of up to `spread` on every value, within the pixel range."""
    return noise.uniform(*clean.shape[1:]).sub_(0.5).mul_(2 * spread).add_(clean).clamp_(0, 1)


@dataclass(frozen=True, init=False)
class Threat(ABC):
    """A budget `eps`, as a number or as text like "8/255". Minimum-norm attacks can do without one."""

    eps: float
    norm: ClassVar[str]
    order: ClassVar[float]

    def __init__(self, eps: float | str = math.inf) -> None:
        object.__setattr__(self, "eps", parse_number(eps) if isinstance(eps, str) else float(eps))
        require(self.eps >= 0, f"eps must be 0 or more, not {eps}.")

    def __str__(self) -> str:
        return f"{type(self).__name__} {format_eps(self.eps)}" if self.bounded else type(self).__name__

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.eps)

    def size(self, offsets: Tensor) -> Tensor:
        """The norm of each image's perturbation."""
        return torch.linalg.vector_norm(offsets.flatten(1), self.order, dim=1)

    def contains(self, clean: Tensor, points: Tensor) -> Tensor:
        """Which points are within budget and range, allowing for float32's rounding of `clean + offset`."""
        values = points.flatten(1)
        in_range = (values.amin(1) >= 0) & (values.amax(1) <= 1)
        return in_range & (self.size(points.double() - clean) <= self.eps * (1 + 1e-6) + 2**-23)

    @abstractmethod
    def project(self, clean: Tensor, points: Tensor) -> Tensor:
        """Bring points within budget and range. Those already there stay."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of size 1 that gains most along the gradient."""

    @abstractmethod
    def random_point(self, clean: Tensor, noise: Noise) -> Tensor:
        """A random start for an attack."""

    def round_to_8_bits(self, clean: Tensor, points: Tensor) -> Tensor:
        """The nearest 8-bit images or, where those exceed the budget, the ones rounded towards `clean`."""
        levels = points * 255
        nearest = levels.round() / 255
        # The allowance stops float rounding from costing a whole level.
        inward = torch.where(points > clean, (levels + 1e-3).floor(), (levels - 1e-3).ceil()) / 255
        return torch.where(per_image(self.contains(clean, nearest), clean), nearest, inward)


class Linf(Threat):
    """No pixel value moves by more than eps."""

    norm, order = "linf", math.inf

    def __init__(self, eps: float | str = math.inf) -> None:
        super().__init__(eps)
        if self.bounded and self.eps >= 1:
            raise InputError(
                f"An Linf eps of {self.eps:g} allows any image, since pixels lie in [0, 1]. "
                f"For {self.eps:g} levels out of 255, write {self.eps:g}/255."
            )

    def size(self, offsets: Tensor) -> Tensor:
        return offsets.flatten(1).abs().amax(1)  # several times faster than vector_norm

    def project(self, clean: Tensor, points: Tensor) -> Tensor:
        return (points - clean).clamp_(-self.eps, self.eps).add_(clean).clamp_(0, 1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def random_point(self, clean: Tensor, noise: Noise) -> Tensor:
        return noisy(clean, noise, self.eps)


class L2(Threat):
    """The Euclidean length of the change is at most eps."""

    norm, order = "l2", 2

    def size(self, offsets: Tensor) -> Tensor:
        return offsets.flatten(1).square().sum(1).sqrt()  # sum() is pairwise, so its error does not grow with size

    def project(self, clean: Tensor, points: Tensor) -> Tensor:
        offsets = points - clean
        shrink = (self.eps / self.size(offsets).clamp_min(TINY)).clamp_max(1)
        return torch.addcmul(clean, offsets, per_image(shrink, clean)).clamp_(0, 1)

    def direction(self, gradient: Tensor) -> Tensor:
        return unit(gradient, 2)

    def random_point(self, clean: Tensor, noise: Noise) -> Tensor:
        radius = per_image(noise.uniform() * self.eps, clean)
        return (clean + radius * unit(noise.normal(*clean.shape[1:]), 2)).clamp_(0, 1)


class L1(Threat):
    """The absolute changes of all pixel values sum to at most eps."""

    norm, order = "l1", 1

    def size(self, offsets: Tensor) -> Tensor:
        return offsets.flatten(1).abs().sum(1)

    def project(self, clean: Tensor, points: Tensor) -> Tensor:
        """The exact Euclidean projection on ball and range together (Croce and Hein 2021)."""
        offsets = points - clean
        room = (offsets.sign().clamp_min_(0) - clean).abs_()
        sizes = shrink_to_sum(offsets.abs().flatten(1), room.flatten(1), self.eps)
        return sizes.view_as(clean).copysign_(offsets).add_(clean).clamp_(0, 1)

    def direction(self, gradient: Tensor, count: Tensor | int = 1) -> Tensor:
        """Equal steps on the `count` steepest values of each image."""
        slopes = gradient.flatten(1).abs()
        count = torch.as_tensor(count, device=slopes.device).expand(len(slopes)).clamp(1, slopes.shape[1])
        least = slopes.topk(int(count.max()), dim=1).values.gather(1, count[:, None] - 1)
        return unit(gradient.sign() * (slopes >= least).view_as(gradient), 1)

    def random_point(self, clean: Tensor, noise: Noise) -> Tensor:
        return self.project(clean, clean + noise.normal(*clean.shape[1:]))


class L0(Threat):
    """At most eps pixels change, by any amount and in all their channels."""

    norm, order = "l0", 0

    def size(self, offsets: Tensor) -> Tensor:
        return (offsets != 0).any(1).flatten(1).sum(1).to(offsets.dtype)

    def project(self, clean: Tensor, points: Tensor) -> Tensor:
        points = points.clamp(0, 1)
        change = (points - clean).square().sum(1, keepdim=True)
        rank = change.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(1).view_as(change)
        return torch.where(rank + 1 <= self.eps, points, clean)

    def direction(self, gradient: Tensor) -> Tensor:
        raise InputError("L0 has no gradient step. Use one-pixel, jsma or carlini-wagner.")

    def random_point(self, clean: Tensor, noise: Noise) -> Tensor:
        return self.project(clean, noise.uniform(*clean.shape[1:]))


def shrink_to_sum(sizes: Tensor, room: Tensor, total: Tensor | float) -> Tensor:
    """`clip(sizes - cut, 0, room)`, with each row's least `cut` that brings its sum down to `total`.

    The sum is piecewise linear in `cut`, so Newton's method, kept inside a bracket, needs about 8 rounds.
    """
    low, high = sizes.new_zeros(len(sizes)), sizes.amax(1)
    cut = low
    for _ in range(40):
        excess = (sizes - cut[:, None]).clamp_min_(0)
        kept = torch.minimum(excess, room)
        sums = kept.sum(1)
        settled = ((sums - total).abs() <= 1e-5 * total) | ((sums <= total) & (cut == 0))
        settled |= high - low <= 1e-6 * high
        if settled.all():
            break
        low, high = torch.where(sums > total, cut, low), torch.where(sums > total, high, cut)
        slope = excess.sub_(kept).sign_().neg_().add_(1).mul_(kept.sign()).sum(1)  # entries at neither bound
        newton = cut + (sums - total) / slope
        cut = torch.where(settled, cut, torch.where((low < newton) & (newton < high), newton, (low + high) / 2))
    # Adding each entry to its pixel rounds once more, so a shrunk row stops that far short of the total.
    allowed = (total - kept.sign().sum(1) * 2**-25).clamp_min(0)
    return kept.mul_(torch.where((cut > 0) | (sums > total), allowed / sums.clamp_min(TINY), 1).clamp_max(1)[:, None])


def threat_named(norm: str, eps: float | str = math.inf) -> Threat:
    kinds: dict[str, type[Threat]] = {"linf": Linf, "l2": L2, "l1": L1, "l0": L0}
    require(norm.lower() in kinds, f"Unknown norm {norm!r}. Choose from {', '.join(kinds)}.")
    return kinds[norm.lower()](eps)
