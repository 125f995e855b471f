"""`verify`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    describe,
    frozen_copy,
    input_settings,
    listed,
    open_images,
    open_model,
)
from stockade.commands.marking import dawn_secret, resolve_mark
from stockade.commands.owners import accuracy_of, accused
from stockade.commands.removal_trial import RemovalTrial, is_lost
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import InputError, require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Card, Framing, Model
from stockade.core.ranks import require_one_process
from stockade.core.subject import count_outputs
from stockade.extraction.dawn import Dawn
from stockade.extraction.oracle import Oracle
from stockade.files.evidence import EVIDENCE_FILE, read_evidence
from stockade.files.folder import is_model_folder
from stockade.files.keys import read_key
from stockade.files.models import load
from stockade.files.remote import Remote, is_url
from stockade.ownership.answers import verify_answers
from stockade.ownership.commitment import commitment_to
from stockade.ownership.evidence import LEVEL, Evidence, ranked
from stockade.ownership.roles import Accused, Mark, Removal, Secret
from stockade.reports.ownership import VerifyReport, outcome, verdict_in_words

_BROKEN = "But the suspect is near chance on --data. Check its weights, mean, std and order of classes."
_NULL = "The null hypothesis is that the suspect was made without your model and key. "
_NULLS = {
    "keyed-binomial": "The key drew each expected answer at random, so the matches are at most binomial.",
    "decoy-keys": "Your key's pattern is then no likelier than those of fresh keys to score highest.",
    "reference-models": "If it was made as the references were, it is no likelier than they are to score highest.",
}


def verify(
    model: ModelName,
    data: object = None,
    *,
    key: str | Path | Secret | None = None,
    references: ModelName | Sequence[ModelName] = (),
    after: str | Removal | None = None,
    commitment: str | Path | None = None,
    state: str | Path | None = None,
    api_key: str | None = None,
    method: str | Mark | None = None,
    test_data: object = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> VerifyReport:
    """Is this model, or the one behind this URL, a copy of yours?

    Args:
        data: Images to report accuracy on. With `after` they are the thief's, and a fifth is held out for that.
        key: The key file or `report.key` from `mark`, or a model folder that is guarded with dawn.
        references: Independent models for the same task. Fingerprints need them for a p-value.
        after: A removal to try on a copy first, by id or as an object.
        commitment: The one that was published, or its file. The key must match it.
        state: For dawn: the server's state folder.
        api_key: For a URL. By default the environment variable STOCKADE_API_KEY.
        method: Only for a mark of your own, since a key never makes code run.
        test_data: With `after`: images to report accuracy on, in place of a share of `data`.
    """
    started, removal = time.perf_counter(), None if after is None else catalogue.resolve(after, "removal", Removal)
    check_options(naming, Naming)
    require_one_process("verify")
    require(test_data is None or (removal and data is not None), "--test-data goes with --after and --data.")
    require(
        data is not None or not (removal and getattr(removal, "needs_data", True)),
        f"{catalogue.id_of(removal)} needs the thief's images. Give --data that the model did not learn from.",
    )
    VerifyReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        secret, promised = _open_key(key, method, commitment)
        test, warnings = _test_for(secret, state), list[str]()
        if is_url(model):
            require(removal is None, "--after changes weights, and a URL gives none. Give the model itself.")
            suspect, opened, card = _open_url(str(model), api_key, secret, naming, device)
        else:
            given = open_model(model, naming)
            opened = _fitting(given, secret, device, "The model")
            suspect, card = accused(opened, device), opened.card
        others = [
            test(accused(_fitting(load(one), secret, device, "A reference"), device)) for one in listed(references)
        ]

        def judged(one: Accused) -> Evidence:
            return _weighed(test(one), others, secret)

        images = _open_data(data, naming, seed, card, secret)
        figures: dict[str, Any] = {"accuracy": None, "measure": None, "images": 0}
        tested, notes = suspect, list(images.notes)
        if isinstance(opened, Guarded) and not isinstance(secret.method, Dawn):
            tested = accused(opened.unguarded(), device)
            notes.append("The model's guards were left out, since they could hide the mark. A URL is tested with them.")
        evidence = judged(tested)
        queries, finding = tested.ask.queries, verdict_in_words(evidence)
        if removal is not None and opened is not None:
            trial = RemovalTrial(removal, judged, suspect, secret, notes)
            absent = is_lost(evidence)
            evidence, finding, figures = trial.run(opened, images, test_data, seed, device)
            if absent:
                warnings.append("The mark was not found before the removal either.")
                figures["removed"] = None
        elif images and images.labels is not None:
            figures = {"accuracy": accuracy_of(suspect.ask, images), "measure": "accuracy", "images": len(images)}
            if evidence.verdict == "independent" and figures["accuracy"] <= 0.1 + 0.9 / secret.classes:
                evidence = replace(evidence, ordinary=False, reason=_BROKEN)
                finding = verdict_in_words(evidence)

    if any(other.verdict == "copy" for other in others):
        warnings.append("A reference model is found to be a copy too. If it is independent, do not trust this key.")
    if secret.unmarked_sha256 != secret.weights_sha256 and opened and opened.digest() == secret.unmarked_sha256:
        warnings.append("These are your own weights from before marking, which carry no watermark.")
    if evidence.verdict == "copy" and commitment is None:
        notes.append("The verdict counts only if the key was fixed beforehand. Show that with --commitment.")
    if evidence.verdict == "copy" and "truths" in secret.tensors:
        notes.append("The verdict holds only if the key's images have the true labels that it stores. Check them.")
    if evidence.verdict == "copy" and state is not None:
        notes.append(
            "The verdict holds only if this client really sent these queries and got these labels. "
            f"Have the SHA-256 of {EVIDENCE_FILE} dated at intervals."
        )
    settings = input_settings(model, None if opened is None else given, data, images, naming)
    settings |= {"method": catalogue.spell(secret.method), "key": describe(key), "state": describe(state)}
    settings |= {"references": list(map(describe, listed(references))), "after": removal and catalogue.spell(removal)}
    settings |= {"test_data": describe(test_data), "seed": seed, "device": str(device)}
    report = VerifyReport(
        command="verify",
        finding=finding,
        warnings=warnings,
        notes=[*card.notes, *notes],
        settings=settings,
        null=evidence.null,
        null_hypothesis=evidence.null and f"{_NULL}{_NULLS[evidence.null]} {evidence.reason}",
        level=LEVEL,
        statistic=evidence.statistic,
        details=evidence.details,
        queries=queries,
        commitment=promised,
        owner=secret.owner,
        references=[{"model": name} | outcome(one) for name, one in zip(settings["references"], others, strict=True)],
        **outcome(evidence),
        **figures,
    )
    return report.conclude(started, out, force)


def _open_key(key: object, method: object, published: str | Path | None) -> tuple[Secret, str | None]:
    """The secret, and its commitment if it has one."""
    if not isinstance(key, Secret | str | Path):
        raise InputError("verify needs the key that mark wrote. Give --key, as in --key runs/marked/key.safetensors.")
    if not isinstance(key, Secret) and is_model_folder(Path(key).expanduser()):
        require(published is None, "A model folder has no commitment. Use the key of mark --method dawn.")
        return _from_folder(key), None
    secret = key if isinstance(key, Secret) else read_key(key, None if method is None else resolve_mark(method))
    resolve_mark(secret.method)
    if published is not None:
        path = Path(published).expanduser()
        text = path.read_text(errors="replace") if len(str(published)) < 256 and path.is_file() else str(published)
        require(
            text.strip().lower() == commitment_to(secret),
            "The key does not match that commitment, so it proves nothing. Give the key that was committed to.",
        )
    return secret, commitment_to(secret)


def _from_folder(folder: str | Path) -> Secret:
    model = load(folder)
    if not (isinstance(model, Guarded) and any(isinstance(guard.method, Dawn) for guard in model.guards)):
        raise InputError(f"{folder} is a model folder without dawn. Give the key.safetensors that mark wrote.")
    require(model.card.channels and model.card.framing, f"{folder} does not record the size of its images.")
    assert model.card.framing is not None
    return dawn_secret(model, (model.card.channels or 0, *model.card.framing.size))


def _test_for(secret: Secret, state: str | Path | None) -> Callable[[Accused], Evidence]:
    if not isinstance(secret.method, Dawn):
        require(state is None, f"--state is for dawn, and this key is of {catalogue.id_of(secret.method)}.")
        return lambda suspect: secret.method.verify(suspect, secret)
    require(state is not None, "dawn's evidence lies with the server. Give its folder as --state.")
    log = read_evidence(state or "")
    return lambda suspect: verify_answers(suspect, secret, log)


def _open_url(
    url: str, api_key: str | None, secret: Secret, naming: Naming, device: torch.device
) -> tuple[Accused, Model | None, Card]:
    require(
        not getattr(secret.method, "white_box", False),
        f"{catalogue.id_of(secret.method)} is read from weights, and a URL gives none. Give the model itself.",
    )
    unused = [name for name in ("weights", "mean", "std", "logits", "guard") if naming.get(name) not in (None, ())]
    require(not unused, f"A URL takes no --{' or --'.join(unused)}: the server has its own.")
    remote = Remote(url, api_key)
    require(
        (remote.shape, remote.classes) == (secret.shape, secret.classes),
        f"The key is for {secret.classes} classes and images of {secret.shape}, but the server has {remote.classes} "
        f"and takes {remote.shape}. Check the URL and the key.",
    )
    return Accused(Oracle.of(remote, device), None, device), None, remote.card


def _fitting(model: Model, secret: Secret, device: torch.device, name: str) -> Model:
    """A frozen copy, checked against the key."""
    copy = frozen_copy(model, device)
    classes = max(count_outputs(copy, torch.full((2, *secret.shape), 0.5, device=device)), 2)
    require(
        classes == secret.classes or getattr(secret.method, "white_box", False),
        f"{name} has {classes} classes, and the key is for {secret.classes}. Labels cannot be compared.",
    )
    return copy


def _open_data(data: object, naming: Naming, seed: int, card: Card, secret: Secret) -> Images:
    if data is None:
        return Images.of(torch.zeros(0, *secret.shape), torch.zeros(0, dtype=torch.long))
    framing = card.framing or Framing(size=(secret.shape[1], secret.shape[2]))
    card = replace(card, channels=secret.shape[0], framing=framing)
    return open_images(data, naming, seed, card, secret.classes)


def _weighed(evidence: Evidence, others: list[Evidence], secret: Secret) -> Evidence:
    """Reference models give a null to a method that has none."""
    others = [other for other in others if other.value is not None]
    if evidence.value is None or evidence.null is not None or not others:
        return evidence
    evidence = ranked(evidence, others, "reference-models")
    return secret.method.weigh(evidence, others) if hasattr(secret.method, "weigh") else evidence
