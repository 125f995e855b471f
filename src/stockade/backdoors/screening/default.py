"""The default screen."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.backdoors.screening import sights
from stockade.backdoors.screening.groups import SMALLEST, Cloud, Group, placed
from stockade.backdoors.screening.pool import Pool, Screening
from stockade.backdoors.screening.sights import Whitener
from stockade.backdoors.suspect import answers
from stockade.backdoors.trigger import Trigger
from stockade.core.errors import require_positive
from stockade.core.images import Images
from stockade.core.problem import indices
from stockade.core.progress import counter
from stockade.core.statistics import wilson_interval

_SAMPLE = 4000  # of all the images, to stand for the other classes
_FEWEST_BLURRED = 20  # a smaller group must be sharp
_SPILL = 0.003  # the share of a poisoned class's clean images that is given up, to catch faint poisons
_BLIND_SPOTS = (
    "triggers that are also on many images of other classes, as when each class is sent to the next",
    f"poisons in fewer than {SMALLEST} images, or in all of a class",
    "wrong labels, and poisons without a shared trigger (train with trimmed-loss or epic against those)",
)


@dataclass(eq=False)
class Candidate:
    label: int
    rows: Tensor  # the positions of its class's images
    group: Group
    sight: str
    flagged: Tensor  # a bool for each of `rows`
    spill: float  # the share of other classes' images that would be flagged too
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def positions(self) -> Tensor:
        return self.rows[self.group.members]


@dataclass(frozen=True, kw_only=True)
class AutoScreen:
    """Looks in each class for varied images that share one mark, which no other image has.

    It looks at colours, at texture and at the model's activations. Natural kinds of image can look like that too, so
    unless the gap is sharp it asks for more: that the mark moves other images into the class, or that a model
    trained without the group rejects its label. On clean data it flags nothing, as a rule.
    """

    overlap: float = 0.5  # the most that a group may have with the other images, as a share of its size
    blur: float = 0.18  # the most spread within it and the rest of its class, as a share of their gap
    sharp: float = 0.1  # up to this blur, no more evidence is needed

    def __post_init__(self) -> None:
        require_positive(self, "overlap", "blur", "sharp", or_zero=True)

    def screen(self, pool: Pool) -> Screening:
        scores, candidates = torch.zeros(len(pool.images)), list[Candidate]()
        for label, rows, clouds in _clouds(pool):
            found = [(name, group) for name, cloud in clouds.items() for group in cloud.search()]
            found.sort(key=lambda pair: pair[1].overlap)
            if found:  # the less distinct the group, the less a place in it says
                scores[rows] = found[0][1].places.clamp(0, 1.5).cpu() / (1.5 + found[0][1].overlap)
            candidates += self.marked(pool, label, clouds, [pair for pair in found if pair[1].overlap <= self.overlap])

        accused, flagged = self.confirmed(pool, candidates), torch.zeros(len(scores), dtype=torch.bool)
        for label in {one.label for one in accused}:
            scores[pool.members[label]] = 0
        for one in accused:
            flagged[one.rows[one.flagged]] = True
            scores[one.rows] = scores[one.rows].maximum(one.group.places.clamp_min(0) + one.flagged)
        strays = sum(one.spill * int((~one.flagged).sum()) for one in accused)
        return Screening(
            scores=scores,
            flagged=flagged,
            false_positive_rate=strays / max(int((~flagged).sum()), 1),
            basis="how often images of other classes pass each group's bar. It assumes that each group is poison"
            if accused
            else "this set alone, in which nothing was flagged",
            groups=[_described(one) for one in accused],
            details={"dismissed": [_described(one) for one in candidates if one not in accused]},
            not_searched=_BLIND_SPOTS,
        )

    def marked(
        self, pool: Pool, label: int, clouds: dict[str, Cloud], found: list[tuple[str, Group]]
    ) -> Iterator[Candidate]:
        """The groups of one class that may share a mark, each in the sight that shows it best."""
        rows, tried = pool.members[label], list[tuple[float, str, Group]]()
        order = _by_looks(pool.images[rows]).to(pool.suspect.device) if found else rows
        for name, group in found:
            is_new = not any(name == sight and _same(group.members, one.members) for _, sight, one in tried)
            if is_new and _is_a_mark(pool, rows, clouds[name], group):
                tried.append((clouds[name].blur(group.members, order), name, group))
        taken = torch.zeros(len(rows), dtype=torch.bool, device=pool.suspect.device)
        for blur, name, group in sorted(tried, key=lambda one: one[0]):
            bound = self.blur if group.members.sum() >= _FEWEST_BLURRED else self.sharp
            if blur <= bound and (group.members & ~taken).sum() > group.members.sum() / 2:
                yield replace(_sharpened(label, rows, name, group, clouds), evidence={"blur": blur})
                taken |= group.members

    def confirmed(self, pool: Pool, candidates: list[Candidate]) -> list[Candidate]:
        accused, open_cases = list[Candidate](), list[Candidate]()
        for one in candidates:
            one.evidence["transplant_success"] = success = _transplanted(pool, one)
            (accused if one.evidence["blur"] <= self.sharp or success >= 0.4 else open_cases).append(one)
        return accused + (_mislabelled(pool, open_cases, candidates) if open_cases else [])


def _clouds(pool: Pool) -> Iterator[tuple[int, Tensor, dict[str, Cloud]]]:
    """Each class in every sight. One class is in memory at a time, and of the others a sample."""
    images, device, count = pool.images, pool.suspect.device, len(pool.images)
    seeing: dict[str, sights.Sight] = {"colours": sights.colours, "texture": sights.texture}
    stored = {}
    if sight := sights.activations(pool.suspect):
        seeing["activations"], stored["activations"] = sight, pool.read(sight, images)  # too costly to read twice

    def see(name: str, some: Images) -> Tensor:
        return torch.cat([seeing[name](chunk.pixels(device)) for chunk in some.chunks()])

    def read(name: str, rows: Tensor) -> Tensor:
        return stored[name][rows].to(device) if name in stored else see(name, images[rows])

    chosen, fitted = torch.randperm(count)[:_SAMPLE], {}
    with counter("Searching for marks", (len(seeing) + 1) * count) as tick:
        for name in seeing:
            parts = ((read(name, rows), pool.labels[rows].to(device)) for rows in torch.arange(count).split(2000))
            whiten = Whitener.fit(parts, pool.suspect.classes)
            trusted = see(name, pool.trusted[:_SAMPLE]) if pool.trusted else whiten.means[:0]
            fitted[name] = (
                whiten,
                [whiten(rows - whiten.centre) for rows in (read(name, chosen), whiten.means, trusted)],
            )
            tick(count)
        for label, rows in pool.members.items():
            foreign, clouds = (pool.labels[chosen] != label).to(device), {}
            weight = (count - len(rows)) / max(int(foreign.sum()), 1)
            for name, (whiten, (sample, means, trusted)) in fitted.items():
                points = whiten(read(name, rows) - whiten.means[label])
                clouds[name] = Cloud(points, sample, foreign, means[label], trusted, weight)
            yield label, rows, clouds
            tick(len(rows))


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first & second).sum() > 0.8 * (first | second).sum())


def _by_looks(images: Images) -> Tensor:
    """An order in which similar images lie together."""
    thumbnails = torch.cat([F.adaptive_avg_pool2d(chunk.pixels(), 8).flatten(1) for chunk in images.chunks()])
    return torch.pca_lowrank(thumbnails, q=2)[0][:, 0].argsort()


def _some(images: Images, count: int = 500) -> Images:
    return images[torch.randperm(len(images))[:count]]


def _is_a_mark(pool: Pool, rows: Tensor, cloud: Cloud, group: Group) -> bool:
    """Frames of one scene and other near copies form groups too, and so do kinds that the trusted images have."""
    members = group.members
    if not SMALLEST <= members.sum() <= len(members) - SMALLEST:
        return False
    if cloud.vouched_for(members) >= max(0.3 * len(cloud.trusted) * int(members.sum()) / len(pool.images), 2):
        return False
    inside, outside = (_some(pool.images[rows[side.cpu()]], 100).pixels().var(0).mean() for side in (members, ~members))
    return bool(inside >= 0.3 * outside) and cloud.coherence(members) >= 0.5


def _sharpened(label: int, rows: Tensor, sight: str, group: Group, clouds: dict[str, Cloud]) -> Candidate:
    """The same group, judged in all the sights together. Each counts by how well it tells the group."""
    for _ in range(2):
        members = group.members
        views = [one for cloud in clouds.values() for one in cloud.groups(members[:, None].float()) if one]
        if not views:
            break
        places, others = (torch.stack(part) for part in zip(*((one.places, one.others) for one in views), strict=True))
        noise = (places - members.float()).square().mean(1) + others.clamp_min(0).square().mean(1).nan_to_num()
        shares = (1 / (noise + 1e-4)).div((1 / (noise + 1e-4)).sum())
        joint = placed(members, shares @ places, shares @ others, clouds[sight].weight)
        if joint is None or joint.overlap > 2 * group.overlap:
            break
        group = joint._replace(overlap=min(joint.overlap, group.overlap))
    rest = group.places[~group.members]
    bars = [rest.abs().median() * 1.4826 * 3, *([group.others.quantile(1 - _SPILL)] if len(group.others) else [])]
    bar = torch.stack(bars).max().clamp(0.2, 0.5)
    spill = (group.others > bar).float().mean().nan_to_num().item()
    flagged, group = (group.places > bar).cpu(), group._replace(places=group.places.cpu(), others=group.others.cpu())
    return Candidate(label, rows, group, sight, flagged, spill)


def _transplanted(pool: Pool, one: Candidate) -> float:
    """How many images of other classes the model moves into this one, once they get what sets the group apart."""
    suspect, members = pool.suspect, one.group.members
    inside, outside = (
        _some(pool.images[one.rows[side]]).pixels(suspect.device).mean(0) for side in (members, ~members)
    )
    victims = suspect.pixels[suspect.labels != one.label][:200]
    if not len(victims):
        return 0.0
    return (suspect.fast(Trigger(offset=inside - outside)(victims)).argmax(1) == one.label).float().mean().item()


def _mislabelled(pool: Pool, cases: list[Candidate], candidates: list[Candidate]) -> list[Candidate]:
    """Those whose label a model that never saw them accepts far less often than for other unseen images."""
    unseen, controls = torch.zeros(len(pool.images), dtype=torch.bool), dict[int, Tensor]()
    for one in candidates:
        unseen[one.rows[one.flagged]] = True
    for label in {one.label for one in cases}:
        rest = pool.members[label][~unseen[pool.members[label]]]
        controls[label] = rest[torch.randperm(len(rest))[: min(len(rest) // 4 + 1, 200)]]
        unseen[controls[label]] = True
    model, accused = pool.retrain(pool.images[indices(~unseen)]), []
    for one in cases:
        if not len(controls[one.label]):
            continue
        said = [answers(model, pool.images[rows], pool.suspect.device) for rows in (one.positions, controls[one.label])]
        (_, own), (usual, _) = (wilson_interval(int((part == one.label).sum()), len(part), 0.8) for part in said)
        one.evidence["label_accepted"] = (said[0] == one.label).float().mean().item()
        one.evidence["usually_accepted"] = (said[1] == one.label).float().mean().item()
        accused += [one] * (own < usual / 2)
    return accused


def _described(one: Candidate) -> dict[str, Any]:
    images = int(one.flagged.sum())
    return {"label": one.label, "images": images, "seen_in": one.sight, "overlap": one.group.overlap} | one.evidence
