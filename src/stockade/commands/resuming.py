"""Claiming a run's folder, and telling whether the checkpoint in it belongs to this run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from stockade import zoo
from stockade.core import catalogue
from stockade.core.errors import require
from stockade.core.ranks import Ranks
from stockade.reports.training import TrainReport
from stockade.training.combination import Combination
from stockade.training.course import Course
from stockade.training.store import Store


def open_store(out: str | Path | None, force: bool, resume: bool, ranks: Ranks) -> Store:
    require(out is not None or not resume, "--resume needs the --out of the run to go on with.")
    if out is None:
        return Store(None, ranks)
    store = Store(Path(out).expanduser() / "checkpoint", ranks)
    begun = store.has_progress()
    require(
        force or resume or not begun,
        f"{out} holds an earlier run. Add --resume to go on with it or --force to start over, or choose another --out.",
    )
    ranks.once(lambda: TrainReport.check_destination(out, force or (resume and begun)))
    return store


def identity_of(settings: dict[str, Any], combination: Combination, course: Course) -> dict[str, Any]:
    """What must be the same for a checkpoint to belong to this run."""
    identity = {name: settings[name] for name in ("weights_sha256", "data_sha256", "mean", "std")}
    identity |= {"method": catalogue.fingerprint(combination.objective), "model": settings["model"] is None}
    # Some built-in architectures differ only in their activations, and so draw the same starting weights.
    identity["architecture"] = settings["model"] if zoo.knows(settings["model"] or "") else None
    identity |= {"addons": list(map(catalogue.fingerprint, combination.parts)), "seed": course.seed}
    return identity | {"eps": course.threat and [course.threat.norm, course.threat.eps]} | asdict(course.recipe)


def claim(store: Store, resume: bool, identity: dict[str, Any]) -> None:
    store.ranks.require_same(identity)
    earlier = store.read("job") if resume and store.has_progress() else None
    if earlier is None:
        store.clear()
        store.write("job", identity)
        return
    differing = ", ".join(name.removesuffix("_sha256") for name in earlier if earlier[name] != identity.get(name))
    require(
        not differing,
        f"The run in {store.folder} differs from this one in: {differing}. "
        "Give the same options and files as before, or start over with --force in place of --resume.",
    )
