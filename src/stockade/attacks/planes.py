"""Linearised decision boundaries, and the shortest way onto one within the pixel range."""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from stockade.attacks.minimum_norm import Search
from stockade.core.classifier import Classifier
from stockade.core.problem import indices, pick
from stockade.core.threats import TINY, per_image


def nearest_plane(model: Classifier, search: Search, points: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """Linearise each rival's lead over the true class at `points`, and choose the one whose zero is nearest.

    Gives `gap` and `normal`, such that the moves which reach that boundary have `normal . move = gap`.
    """
    labels = search.problem.labels
    weights = points.new_zeros(*rivals.shape, search.clean_logits.shape[1]).scatter_(2, rivals[:, :, None], 1.0)
    weights.scatter_(2, labels[:, None, None].expand(-1, rivals.shape[1], 1), -1.0)
    logits, normals = model.jacobian(points, weights)
    gaps = (pick(logits, labels) + search.clearance)[:, None] - logits.gather(1, rivals)
    if rivals.shape[1] == 1:
        return rescaled(gaps[:, 0], normals[:, 0])

    slopes = torch.stack([_dual_norm(normal.flatten(1), search.problem.threat.norm) for normal in normals.unbind(1)], 1)
    nearest = (gaps.abs() / slopes).nan_to_num(math.inf, math.inf).argmin(1)
    return rescaled(pick(gaps, nearest), normals[torch.arange(len(points), device=points.device), nearest])


def rescaled(gap: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
    """The same plane with a largest entry of 1 in its normal, so that squares neither overflow nor underflow."""
    largest = normal.flatten(1).abs().amax(1)
    return (gap / largest).nan_to_num(0.0, 0.0, 0.0), normal / per_image(largest.clamp_min(TINY), normal)


def _dual_norm(vectors: Tensor, norm: str) -> Tensor:
    if norm == "l2":
        return torch.linalg.vector_norm(vectors, dim=1)
    return vectors.abs().sum(1) if norm == "linf" else vectors.abs().amax(1)


def smallest_move(points: Tensor, normal: Tensor, gap: Tensor, norm: str) -> Tensor:
    """The shortest move with `normal . move = gap` that stays in [0, 1]. If there is none, all the room is used."""
    slopes = normal.flatten(1).abs()
    signs = normal.flatten(1).sign().mul_(gap.sign()[:, None])
    room = signs.clamp_min(0).sub_(points.flatten(1)).mul_(signs)
    if norm == "l1":
        sizes = _fill_steepest(slopes.mul_(room.sign()), room, gap.abs())
    else:
        sizes = _fill_evenly(slopes, room, gap.abs(), in_proportion=norm == "l2")
    return sizes.mul_(signs).view_as(points)


def _fill_evenly(slopes: Tensor, room: Tensor, gap: Tensor, in_proportion: bool) -> Tensor:
    """`min(level, room)` or, in proportion, `min(level * slopes, room)`, at the level that closes the gap.

    The gain is concave and piecewise linear in the level, so Newton's method climbs to it from below in a few
    rounds, which is far cheaper than sorting.
    """
    rates = slopes.square() if in_proportion else slopes
    reachable = vecdot(slopes, room) > gap
    level = torch.where(reachable, gap / vecdot(rates, room.sign()).clamp_min(TINY), 1 / TINY)
    sizes, scratch = torch.empty_like(room), torch.empty_like(room)
    for _ in range(50):
        wanted = torch.mul(slopes, level[:, None], out=sizes) if in_proportion else level[:, None]
        torch.minimum(wanted, room, out=sizes)
        missing = gap - torch.mul(slopes, sizes, out=scratch).sum(1)
        short = reachable & (missing > 1e-4 * gap)
        if not short.any():
            break
        rate = torch.sub(room, sizes, out=scratch).sign_().mul_(rates).sum(1)
        level = torch.where(short, level + missing / rate.clamp_min(TINY), level).clamp_max(1 / TINY)
    return sizes


def _fill_steepest(slopes: Tensor, room: Tensor, gap: Tensor, count: int = 32) -> Tensor:
    """Use up the room in falling order of slope. Few values are needed as a rule, so only `count` are sorted."""
    steepest, places = slopes.topk(min(count, slopes.shape[1]), dim=1)
    their_room = room.gather(1, places)
    gains = steepest * their_room
    missing = gap[:, None] - gains.cumsum(1)
    used = ((missing + gains) / steepest.clamp_min(TINY)).clamp_min_(0).minimum(their_room)
    sizes = torch.zeros_like(room).scatter_(1, places, used)
    short = indices((missing[:, -1] > 0) & (steepest[:, -1] > 0))
    if len(short) and count < slopes.shape[1]:
        sizes[short] = _fill_steepest(slopes[short], room[short], gap[short], 8 * count)
    return sizes
