import errno
import json
import re

import numpy as np
import pytest
import torch
from toys import linear_task

import stockade
from stockade.core.spool import Spool
from stockade.files.folder import save_model
from stockade.reports import robustness
from stockade.reports.robustness import percent

NAMES = ["<script>alert(1)</script>", "café & {{ 7*7 }}", "$\\frac$", *"defghij"]


@pytest.fixture(scope="module")
def report():
    model, *data = linear_task()
    return stockade.audit(model, data, [stockade.Linf(0.01), stockade.Linf(0.02)], classes=NAMES, min_robust=0.99)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_json_and_npz_agree_with_the_report(report, tmp_path):
    report.save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    for key in (
        "format",
        "command",
        "seconds",
        "images",
        "clean_correct",
        "robust_correct",
        "forward_passes",
        "passed",
    ):
        assert saved[key] == getattr(report, key)
    assert (saved["format"], saved["command"], saved["settings"]["eps"]) == (1, "audit", [0.01, 0.02])
    assert len(saved["settings"]["weights_sha256"]) == len(saved["settings"]["data_sha256"]) == 64
    arrays = np.load(tmp_path / "adversarial.npz")
    assert arrays["images"].dtype == np.float32
    assert np.array_equal(arrays["images"], report.adversarial_images.permute(0, 2, 3, 1))
    assert arrays["indices"].tolist() == report.adversarial_indices.tolist()
    assert len(arrays["indices"]) == saved["clean_correct"] - saved["robust_correct"]


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = report.to_html()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "café &amp; {{ 7*7 }}" in page
    assert all(source.startswith("data:image/") for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.count("data:image/png") == 24
    for text in (report.finding, percent(report.robust_interval[0]), "Failed.", "What was not tried", "svg+xml"):
        assert text in page


def test_an_earlier_result_needs_force_and_other_files_stay(report, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    report.save(tmp_path)
    (tmp_path / "adversarial-png").mkdir()
    with pytest.raises(stockade.InputError, match="--force"):
        report.save(tmp_path)
    report.save(tmp_path, force=True)
    assert sorted(contents(tmp_path)) == ["adversarial.npz", "notes.txt", "report.html", "report.json"]


def test_force_never_removes_a_folder_that_is_not_a_result(report, tmp_path):
    (tmp_path / "adversarial-png").mkdir()
    with pytest.raises(stockade.InputError, match="no earlier result"):
        report.save(tmp_path, force=True)


def test_a_full_disk_leaves_the_earlier_result_whole(report, tmp_path, monkeypatch):
    def half(tally, path):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(report.save(tmp_path))
    monkeypatch.setattr(robustness, "write_npz", half)
    with pytest.raises(stockade.InputError, match="No space left"):
        report.save(tmp_path, force=True)
    assert contents(tmp_path) == before


def test_a_full_disk_under_the_weights_is_named(tmp_path):
    resource, model = pytest.importorskip("resource"), stockade.load(linear_task()[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save_model(model, tmp_path)
        with pytest.raises(stockade.InputError, match=r"File too large.*TMPDIR"):
            Spool((2000,), torch.uint8).extend(torch.zeros(1, 2000, dtype=torch.uint8))  # less than one buffer
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_percentages_never_round_to_all_or_none():
    assert [percent(rate) for rate in (0, 1e-5, 0.4567, 0.99999, 1)] == ["0.0%", "0.1%", "45.7%", "99.9%", "100.0%"]
