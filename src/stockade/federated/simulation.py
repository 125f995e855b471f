"""Clients and a server in one process."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stockade.backdoors.suspect import answers, correct
from stockade.backdoors.trigger import Aim, Trigger, successes
from stockade.core.borrowing import reseed, same_draws
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError, require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.federated.attacks import Attack
from stockade.federated.averages import FedAvg
from stockade.federated.baffle import error_profile
from stockade.federated.roles import median
from stockade.federated.server import Reply, Server, Weights
from stockade.training.course import Course
from stockade.training.loop import fit


def shares(images: Images, clients: int, alpha: float | None, seed: int) -> list[Images]:
    """Even and random or, with `alpha`, each class divided by a Dirichlet draw. Every client gets at least two."""
    require(len(images) >= 2 * clients, f"{clients} clients need at least {2 * clients} images, not {len(images)}.")
    assert images.labels is not None
    draws = np.random.default_rng(seed % 2**63)
    order, owners = draws.permutation(len(images)), np.arange(len(images)) % clients
    if alpha is not None:
        labels = images.labels.numpy()[order]
        for label in np.unique(labels):
            rows = 2 * clients + np.flatnonzero(labels[2 * clients :] == label)
            owners[rows] = draws.choice(clients, len(rows), p=draws.dirichlet([alpha] * clients))
    return [images[torch.from_numpy(order[owners == client])] for client in range(clients)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulation:
    model: Model  # gives logits. Every client trains it in turn
    server: Server
    clients: Sequence[Images]
    course: Course  # an honest client's, but for the images and the seed
    tested: Images
    rounds: int
    taking_part: int  # in each round
    attack: Attack | None = None
    attackers: Sequence[int] = ()
    trigger: Trigger = field(default_factory=Trigger)
    aim: Aim = field(default_factory=lambda: Aim(0))
    profiles: dict[int, dict[int, Tensor]] = field(default_factory=dict)  # each validator's, by round

    def run(self) -> Iterator[dict[str, Any]]:
        """Each round's record, with the test figures. The model ends with the server's weights."""
        for number in range(1, self.rounds + 1):
            replies = self.replies(number)
            reseed(self.course.seed_for("server", number), self.course.device)
            record, model = self.server.conclude(replies, self._poll), self._frozen(self.server.weights)
            record["accuracy"] = correct(model, self.tested, self.course.device).double().mean().item()
            record["attack_success"] = None
            if self.attack:
                hits, victims = successes(model, self.tested, self.trigger, self.aim, self.course.device)
                record["attack_success"] = hits / victims if victims else None
            yield record

    def replies(self, number: int) -> dict[int, Reply | None]:
        draws = torch.Generator().manual_seed(self.course.seed_for("sample", number))
        chosen = torch.randperm(len(self.clients), generator=draws)[: self.taking_part].tolist()
        striking = self.attack is not None and self.attack.strikes(number, self.rounds)
        hostile = sorted(set(chosen) & set(self.attackers)) if striking else []
        trained = {client: self._trained(client, number, self.course) for client in chosen if client not in hostile}
        if self.attack and hostile:
            total, theirs = (sum(len(self.clients[client]) for client in some) for some in (chosen, hostile))
            trained |= self._hostile(self.attack, hostile, number, total / theirs, [*filter(None, trained.values())])
        return {client: Reply(own, len(self.clients[client])) if own else None for client, own in trained.items()}

    def rehearsal(self, images: Images) -> Iterator[Tensor]:
        """Honest updates from every stage of training, again and again, on the server's own images."""
        size = max(min(sum(map(len, self.clients)) // len(self.clients), len(images) // 2), 2)
        for run in itertools.count():
            course, server = replace(self.course, seed=self.course.seed_for(run)), Server(self.server.first, FedAvg())
            for number in range(1, self.rounds + 1):
                clients = [images[torch.randperm(len(images))[:size]] for _ in range(10)]
                twin = replace(self, server=server, clients=clients, course=course, taking_part=10, attack=None)
                with same_draws(course.device):
                    replies = twin.replies(number)
                require(all(replies.values()), "The loss became NaN or infinite. Lower --rate.")
                yield from (server.update_of(reply.weights) for reply in replies.values() if reply)
                server.conclude(replies)

    def _hostile(
        self, attack: Attack, clients: list[int], number: int, boost: float, honest: list[Weights]
    ) -> dict[int, Weights | None]:
        """They know the honest clients' updates, and how much they count in a plain mean."""
        server, recipe = self.server, self.course.recipe
        norm = median(torch.stack([server.update_of(one).norm() for one in honest])).item() if honest else torch.inf
        prepared = {"trigger": self.trigger, "aim": self.aim, "reach": attack.reach(norm, boost)}
        recipe = replace(recipe, epochs=attack.epochs or recipe.epochs)
        course = replace(self.course, objective=attack, prepared=prepared, recipe=recipe)
        trained = (self._trained(client, number, course) or server.weights for client in clients)
        learned = dict(self.model.named_parameters(remove_duplicate=False))
        # A boosted variance could turn negative.
        boosts = [torch.full_like(server.weights[name], boost if name in learned else 1) for name in server.names]
        updates = torch.stack(list(map(server.update_of, trained)))
        updates = attack.submitted(updates, torch.cat([one.flatten() for one in boosts]), norm)
        return dict(zip(clients, map(server.moved, updates), strict=True))

    def _trained(self, client: int, number: int, course: Course) -> Weights | None:
        self.model.load_state_dict(self.server.weights)
        with suppress(InputError):  # its loss became NaN, so it has nothing to send
            fit(self.model, replace(course, images=self.clients[client], seed=course.seed_for(client, number)), None)
            return {name: value.clone() for name, value in self.model.state_dict().items()}
        return None

    def _frozen(self, weights: Weights) -> Classifier:
        self.model.load_state_dict(weights)
        return Classifier(self.model.eval(), 256)

    def _poll(self, candidate: Weights, number: int, accepted: list[int]) -> list[bool | None]:
        gate, model, votes = self.server.gate, self._frozen(candidate), list[bool | None]()
        assert gate is not None
        for client, images in enumerate(self.clients[: gate.validators]):
            assert images.labels is not None
            own = self.profiles.setdefault(client, {})
            own[number] = error_profile(answers(model, images, self.course.device), images.labels, self.course.classes)
            vote = gate.objects(own, accepted, number)
            votes.append(False if vote and client in self.attackers else vote)
        return votes
