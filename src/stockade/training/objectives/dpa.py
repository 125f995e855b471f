"""Deep partition aggregation: training, and its certificate against poisoning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.borrowing import copy_of
from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.model import Edit, Model, find_scores
from stockade.core.outputs import Readout
from stockade.core.problem import pick, without
from stockade.core.progress import counter
from stockade.training.course import Course
from stockade.training.edits import Layout, attach_edit
from stockade.training.loop import History, fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


class Votes(Edit):
    """Further networks beside the model's own. The output is each class's votes, less a fraction that breaks ties."""

    reads_logits = True
    empty: Tensor  # which members had no images, and so vote for class 0

    def __init__(self, network: nn.Module, members: int, logits: str | None) -> None:
        super().__init__()
        self.logits = logits
        self.others = nn.ModuleList(copy_of(network) for _ in range(members - 1))
        self.register_buffer("empty", torch.zeros(members, dtype=torch.bool))

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        others = (find_scores(other(inputs.clone()), len(inputs), self.logits).float() for other in self.others)
        scores = torch.stack([run(inputs.clone()), *others])
        classes = scores.shape[2]
        votes = F.one_hot(scores.argmax(2).masked_fill(self.empty[:, None], 0), classes).sum(0)
        ranked = votes - torch.arange(classes, device=votes.device) / (2 * classes)
        return with_gradient_of(ranked, scores.softmax(2).sum(0))


def tolerances(votes: Tensor) -> Tensor:
    """For each row, how many training images may be added or removed without changing the winner."""
    winners = votes.argmax(1)  # the first of equals
    earlier = torch.arange(votes.shape[1], device=votes.device) < winners[:, None]
    return ((pick(votes, winners) - without(votes.float() + earlier, winners).amax(1)) / 2).floor().long()


@dataclass(frozen=True, kw_only=True)
class Dpa(Standard):
    """Against any poison, with a proof: split the images by a hash, train a network on each part, and let them vote.

    One added or removed image changes one vote at most, so `certify` can tell how many each answer withstands.
    Levine and Feizi 2021.
    """

    members: int = 50
    by_content: ClassVar = True  # which images it learns from must not depend on the others
    recipe: ClassVar = Recipe(batch_size=32, rate=0.05, schedule="triangle", peak=0.25)

    def __post_init__(self) -> None:
        require(2 <= self.members <= 3000, f"dpa needs between 2 and 3,000 members, not {self.members}.")

    def survey(self, model: Model, probe: Tensor) -> Layout:
        require(not model.edits, "dpa copies the bare network, so it cannot take an edited model or an ensemble.")
        with torch.no_grad():
            readout = Readout.detect(model.eval(), probe)
        require(
            readout.kind in ("logits", "log-softmax") and readout.outputs > 1,
            "dpa needs one logit for each class. Remove the model's last softmax or sigmoid.",
        )
        return {"logits": model.card.logits}

    def build(self, network: nn.Module, layout: Layout) -> Votes:
        return Votes(network, self.members, layout["logits"])

    def partitions(self, images: Images) -> list[Images]:
        """Each is sorted by content, so that the order of the data changes nothing."""
        assert images.labels is not None
        digests = list(images.hashes())
        keys = list(zip(digests, images.labels.tolist(), strict=True))
        order = torch.tensor(sorted(range(len(images)), key=keys.__getitem__))
        # The paper's sum of pixels leaves most parts empty for binary or grey images. The first byte holds images out.
        parts = torch.tensor([int.from_bytes(digest[1:]) % self.members for digest in digests])[order]
        return [images[order[parts == number]] for number in range(self.members)]

    def run(self, model: Model, course: Course) -> History:
        """Nothing that a member learns with comes from another's images: not a speed, a step count or a stop."""
        votes: Any = attach_edit(
            self, model, self.survey(model, course.images[:8].pixels(course.device)), course.device
        )
        networks, histories = [model.network, *votes.others], list[History]()
        with counter("Training the members", self.members) as tick:
            for number, (network, images) in enumerate(zip(networks, self.partitions(course.images), strict=True)):
                votes.empty[number] = not images
                if images:
                    histories.append(self._train(Model(network, model.card), images, course, number))
                tick(1)
        require(not any(one.stopped for one in histories), "A member's loss became NaN or infinite. Lower --rate.")
        losses = torch.tensor([[epoch["loss"] for epoch in one.epochs] for one in histories])
        return History(
            images=sum(one.images for one in histories),
            seconds=sum(one.seconds for one in histories),
            epochs=[{"epoch": epoch, "loss": loss} for epoch, loss in enumerate(losses.mean(0).tolist(), 1)],
            kept=course.recipe.epochs,
        )

    def _train(self, member: Model, images: Images, course: Course, number: int) -> History:
        course = replace(course, seed=course.seed_for("member", number), store=course.store.inside(f"member-{number}"))
        # Batch norm needs two.
        return fit(member, replace(course, images=images if len(images) > 1 else images[torch.tensor([0, 0])]), None)
