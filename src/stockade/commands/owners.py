"""What `mark` and `verify` share: a model and images made ready for an owner, a thief or a test."""

from dataclasses import replace

import torch

from stockade.backdoors.suspect import answers
from stockade.commands.holding_out import without_copies
from stockade.commands.inputs import (
    open_images,
)
from stockade.commands.suspects import doubts_about_answers
from stockade.commands.trainee import check_changeable, describing
from stockade.core.errors import require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.subject import Subject
from stockade.core.threats import Threat
from stockade.extraction.oracle import Oracle
from stockade.ownership.roles import Accused, Owner
from stockade.training.job import with_logits

_MOST_HELD_OUT = 2000


def owner_of(model: Model, images: Images, seed: int, device: torch.device, threat: Threat | None = None) -> Owner:
    """`model` is a frozen copy. Images without labels get its answers."""
    check_changeable(model)
    probed = images or Images.of(torch.rand(8, *images.shape), None)
    subject = Subject.prepare(model, probed, device, tuning=False)
    subject, labelled, notes = subject.bare or subject, images.labels is not None, list[str]()
    require(
        subject.gradient_error is None, f"This needs the model's gradients, which failed with {subject.gradient_error}."
    )
    if images and not labelled:
        images = replace(images, labels=answers(subject.original, images, device))
        notes.append("The images have no labels, so the model's own answers stand in for them.")
    probe, readout = probed[:2].pixels(device), subject.judge.readout
    return Owner(
        model=with_logits(model, probe, readout),
        images=images,
        labelled=labelled,
        threat=threat,
        classes=readout.classes,
        batch_size=subject.original.batch_size,
        probe=probe,
        seed=seed,
        device=device,
        notes=notes,
    )


def divided(owner: Owner, model: Model, test_data: object, share: int = 10) -> tuple[Owner, Images, bool]:
    """The owner with images to learn from, then those to report on, and whether these have true labels."""
    images, labelled, view = owner.images, owner.labelled, owner.view(owner.model)
    require(len(images) >= 20, f"This needs 20 different images, and got {len(images)}.")
    if test_data is None:
        count = min(len(images) // share, _MOST_HELD_OUT)
        images, held_out = images[count:], images[:count]
    else:
        held_out = open_images(
            test_data, {"limit": 5 * _MOST_HELD_OUT}, owner.seed, describing(model, images).card, model
        )
        if not (labelled := held_out.labels is not None):
            held_out = replace(held_out, labels=answers(view, held_out, owner.device))
        images, notes, doubts = without_copies(images, held_out, "given", most=0.5)
        require(not doubts, "Most of --data is in --test-data too. Leave --test-data out, or give other images.")
        owner.notes.extend(notes)
    some = owner.images[:500]
    doubts = doubts_about_answers(
        answers(view, some, owner.device), some.labels if owner.labelled else None, owner.classes
    )
    require(not doubts, " ".join(doubts))
    return replace(owner, images=images), held_out, labelled


def accuracy_of(oracle: Oracle, images: Images) -> float:
    """A refused image counts as wrong."""
    best = oracle.about(images).max(1)
    return ((best.indices == images.labels) & (best.values > 0)).double().mean().item()


def accused(model: Model, device: torch.device) -> Accused:
    """`model` must be in eval mode and on the device."""
    return Accused(Oracle.of(model, device), model.unguarded() if isinstance(model, Guarded) else model, device)
