import itertools
import shutil
from pathlib import Path

import pytest

from stockade.reports.report import Report
from stockade.reports.staging import recover, staged

NAMES = ("model", "report.html", "extra.npz", "report.json")
EARLIER = {"model/weights": "old", "extra.npz": "old", "report.html": "old", "report.json": "old", "notes.txt": "mine"}
LATER = {"model/weights": "new", "report.html": "new", "report.json": "new", "notes.txt": "mine"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def save(folder):
    with staged(folder, NAMES) as new:
        fill(new, {name: text for name, text in LATER.items() if text == "new"})


def test_after_a_kill_at_any_moment_one_whole_result_comes_back(tmp_path, monkeypatch):
    folder, rename, moments = fill(tmp_path / "out", EARLIER), Path.rename, []

    def watched(source, destination):
        moments.append(shutil.copytree(folder, tmp_path / f"before-{len(moments)}"))
        rename(source, destination)
        moments.append(shutil.copytree(folder, tmp_path / f"after-{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        save(folder)
    for moment in moments:
        shown = {name: text for name, text in contents(moment).items() if "unfinished" not in name}
        assert "report.json" not in shown or shown in (EARLIER, LATER)
        assert "report.html" not in shown or shown | {"report.json": shown["report.html"]} in (EARLIER, LATER)
        Report.check_destination(moment, force=True)
    assert list(map(contents, moments)) == [EARLIER] * 9 + [LATER] * 7
    assert not list(tmp_path.glob("*/*unfinished*"))


@pytest.mark.parametrize("renames", range(8))
@pytest.mark.parametrize("done", [False, True])
def test_ctrl_c_leaves_one_whole_result(tmp_path, monkeypatch, renames, done):
    rename, count = Path.rename, itertools.count()

    def interrupted(source, destination):
        now = next(count) == renames
        if done or not now:
            rename(source, destination)
        if now:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(fill(tmp_path, EARLIER))
    assert contents(tmp_path) == (EARLIER if renames + done < 5 else LATER)
    assert not list(tmp_path.glob("*unfinished*"))


def test_a_save_that_is_still_running_is_left_alone(tmp_path):
    with staged(tmp_path, NAMES) as new:
        fill(new, {"model/weights": "new"})
        recover(tmp_path)
    assert contents(tmp_path) == {"model/weights": "new"}
