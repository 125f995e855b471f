"""Keeping the images that a model is judged on apart from those that it learns from."""

import torch

from stockade.commands.inputs import open_labelled
from stockade.commands.trainee import Trainee
from stockade.core.errors import require
from stockade.core.images import Images

AUDITED = 1000  # held-out images in the closing audit, at most


def held_out_count(images: Images, most: int = AUDITED) -> int:
    return max(min(len(images) // 10, most), 1)


def split(images: Images, count: int, seed: int) -> tuple[Images, Images]:
    """The rest, and a seeded sample of `count`."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed % 2**63))
    return images[order[count:].sort().values], images[order[:count].sort().values]


def split_by_content(images: Images) -> tuple[Images, Images]:
    """The rest, and about a tenth. Where an image goes depends on its pixels alone."""
    held = torch.tensor([digest[0] < 26 for digest in images.hashes()])
    return images[~held], images[held]


def shuffled(images: Images, seed: int) -> Images:
    return images[torch.randperm(len(images), generator=torch.Generator().manual_seed(seed % 2**63))]


def distinct(images: Images) -> Images:
    """One of each image, so that any held-out share is new."""
    firsts = {digest: position for position, digest in reversed(list(enumerate(images.hashes())))}
    return images[torch.tensor(sorted(firsts.values()))]


def without_copies(
    images: Images, held_out: Images, name: str, most: float, originals: str = "held-out ones"
) -> tuple[Images, list[str], list[str]]:
    """The images less any copy of a held-out one, then notes and warnings. Above the share `most`, copies stay."""
    taken = set(held_out.hashes())
    copies = torch.tensor([one in taken for one in images.hashes()], dtype=torch.bool)
    count = int(copies.sum())
    if count > most * len(images):
        doubt = f"{count:,} of the {name} images are also among the audited ones, so the figures may be far too high."
        return images, [], [f"{doubt} Give other images as --test-data."]
    note = f"{count:,} of the {name} images were left out, since they are copies of {originals}."
    return images[~copies], [note] * bool(count), []


def hold_out(
    trainee: Trainee, test_data: object, seed: int, most: int = AUDITED, by_content: bool = False
) -> tuple[Images, Images, list[str], list[str]]:
    """The images to learn from and up to `most` to judge on. Then notes, and a warning if the two overlap."""
    images = trainee.images
    if test_data is not None:
        held_out = open_labelled(test_data, {"limit": most}, seed, trainee.model.card, trainee.classes)
    elif by_content:
        images, held_out = split_by_content(images)
        held_out = shuffled(held_out, seed)  # only the first are judged on, and files come class by class
        require(images and held_out, "There are too few images to hold some out. Give --test-data.")
    else:
        images, held_out = split(images, held_out_count(images, most), seed)
    images, notes, doubts = without_copies(images, held_out, "training", most=0 if by_content else 0.1)
    return images, held_out[:most], notes, doubts
