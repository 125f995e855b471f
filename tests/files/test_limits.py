import io
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stockade.core.errors import InputError
from stockade.files import checkpoints
from stockade.files.data import read_images


def test_too_many_images_are_refused_from_the_header(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (10**10, 1, 1)}
    )
    with zipfile.ZipFile(tmp_path / "many.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    with pytest.raises(InputError, match="the limit is 20,000,000"):
        read_images(tmp_path / "many.npz")


def test_too_many_parquet_rows_are_refused(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"image": [b""] * 3, "label": [None] * 3}), tmp_path / "many.parquet")
    monkeypatch.setattr("stockade.files.source.MAX_IMAGES", 2)
    with pytest.raises(InputError, match="holds 3 images"):
        read_images(tmp_path / "many.parquet")


def test_images_that_would_fill_the_disk_are_refused_at_the_first(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", images=np.zeros((100, 8, 8, 3), np.uint8))
    monkeypatch.setattr("stockade.files.decoding.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=99 * 8 * 8 * 3))
    with pytest.raises(InputError, match="MiB free"):
        read_images(tmp_path / "data.npz")
    assert len(read_images(tmp_path / "data.npz", limit=99)) == 99


def test_small_files_of_huge_weights_are_refused(tmp_path, monkeypatch):
    torch.save({"fc.weight": torch.zeros(1).expand(10**9, 64)}, tmp_path / "view.pt")
    with pytest.raises(InputError, match="238 GiB; the limit is 32"):
        checkpoints.read_checkpoint(tmp_path / "view.pt")

    with zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**5))
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 10**4)
    with pytest.raises(InputError, match="the limit is"):
        checkpoints.read_checkpoint(tmp_path / "packed.pt")
