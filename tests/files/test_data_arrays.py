"""Tensors, arrays, .npz files, Datasets and DataLoaders."""

import io
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from stockade.core.errors import InputError
from stockade.core.model import Card, Framing
from stockade.core.spool import Spool
from stockade.files import decoding
from stockade.files.data import read_images

BYTES = torch.randint(256, (150, 3, 6, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
X, Y = BYTES / 255, torch.arange(150) % 4
NHWC = BYTES.permute(0, 2, 3, 1).contiguous().numpy()


def npz(folder, save=np.savez_compressed, **arrays):
    save(folder / "data.npz", **arrays)
    return folder / "data.npz"


FORMS = {
    "tensors": lambda _: (X, Y),
    "uint8": lambda _: (BYTES, Y.tolist()),
    "float64": lambda _: (X.double().numpy(), Y.numpy()),
    "nhwc": lambda _: (NHWC, Y),
    "uint16": lambda _: (NHWC.astype(np.uint16) * 257, Y),
    "needs-grad": lambda _: (X.clone().requires_grad_(), Y),
    "images": lambda _: read_images((X, Y)),
    "npz": lambda folder: npz(folder, images=NHWC, labels=Y),
    "npz-float": lambda folder: npz(folder, np.savez, images=X.permute(0, 2, 3, 1).numpy().astype(">f4"), labels=Y),
    "npz-nchw": lambda folder: npz(folder, images=BYTES, labels=Y),
    "npz-fortran": lambda folder: npz(folder, images=np.asfortranarray(NHWC), labels=Y),
    "dataset": lambda _: TensorDataset(X, Y),
    "dicts": lambda _: [{"img": Image.fromarray(x), "label": int(y), "id": 7} for x, y in zip(NHWC, Y, strict=True)],
    "stream": lambda _: zip(X, Y, strict=True),
    "shuffled": lambda _: DataLoader(TensorDataset(X, Y), batch_size=32, shuffle=True, drop_last=True),
    "own-sampler": lambda _: DataLoader(TensorDataset(X, Y), batch_size=149, sampler=range(150)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sample", [{}, {"first": 70}, {"limit": 20, "seed": 3}, {"limit": 999}], ids=str)
def test_every_form_gives_the_same_images(form, sample, tmp_path):
    images = read_images(FORMS[form](tmp_path), **sample)
    assert torch.equal(images.indices, read_images(X, **sample).indices)
    assert torch.equal(images.pixels(), X[images.indices])
    assert torch.equal(images.labels, Y[images.indices])
    assert images.labels.dtype == torch.int64


def test_samples():
    def chosen(**sample):
        return read_images(X, **sample).indices.tolist()

    assert chosen(first=3) == [0, 1, 2]
    assert chosen(limit=999) == chosen(first=999) == list(range(150))
    assert len(chosen(limit=20)) == 20
    assert chosen(limit=20) == sorted(set(chosen(limit=20))) != chosen(limit=20, seed=1)
    assert set(chosen(limit=20)) < set(chosen(limit=40))


def test_ready_tensors_are_not_copied():
    images = read_images((X, Y), card=Card(channels=3, framing=Framing(size=(6, 5), crop=0.875)))
    assert images.store.data_ptr() == X.data_ptr()
    assert images.notes == ()
    assert read_images(X).labels is None


def test_arrays_are_fitted_to_the_card(tmp_path):
    card = Card(channels=3, framing=Framing(size=(9, 8), interpolation="bicubic"))
    exact = read_images(npz(tmp_path, images=NHWC[..., 0]), card=card)
    floats = read_images(X[:, :1], card=card)
    expected = np.asarray(Image.fromarray(NHWC[7, ..., 0]).resize((8, 9), Image.BICUBIC)) / 255
    assert exact.shape == floats.shape == (3, 9, 8)
    assert np.allclose(exact.pixels()[7, 2], expected)
    assert (floats.pixels() - exact.pixels()).abs().mean() < 1 / 255
    assert 0 <= floats.pixels().min() < floats.pixels().max() <= 1
    assert "resized to 9x8" in floats.notes[0]
    assert "Grey was copied" in floats.notes[1]

    grey = read_images(X, card=Card(channels=1)).pixels()
    assert torch.allclose(grey[:, 0], 0.299 * X[:, 0] + 0.587 * X[:, 1] + 0.114 * X[:, 2], atol=1e-6)
    assert read_images(torch.ones(1, 3, 2, 2), card=Card(channels=1)).pixels().max() == 1


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (X * 255, "divide them by 255"),
        ((X - 0.5) / 0.25, "--mean and --std"),
        (X * 1.00001, "rounding"),
        (X.index_fill(0, torch.tensor([99]), torch.nan), "NaN"),
        (BYTES.long(), "int64"),
    ],
)
def test_bad_pixels_are_refused_from_every_source(pixels, message, tmp_path):
    for source in ((pixels, Y), TensorDataset(pixels, Y), npz(tmp_path, images=pixels, labels=Y)):
        with pytest.raises(InputError, match=message):
            read_images(source)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ((X.flatten(1), Y), {}, "N x C x H x W"),
        (X[0], {}, "one colour image"),
        ((X[:0], Y[:0]), {}, "no images"),
        ([], {}, "no images"),
        ((X, Y[:9]), {}, "150 images"),
        ((X[:, :2], Y), {"card": Card(channels=3)}, "2 channel"),
        (X, {"limit": 0}, "--limit"),
        (X, {"limit": 1, "first": 1}, "not both"),
        (X, {"size": (0, 4)}, "--size"),
        (X, {"size": (10**5, 10**5)}, "80,000,000"),
        ({"images": X}, {}, "dict cannot be"),
        (None, {}, "cannot be the data"),
        ("nowhere.npz", {}, "no file or folder"),
        (TensorDataset(X, Y, Y), {}, "3 parts"),
        ([(X[0], 0), (X[1], None), (X[2], 1)], {}, r"None \(image 1\)"),
        ([(X[0], "a"), (X[1], "b"), (X[2], "c")], {"first": 2}, "may lack some"),
        ([(X[0], 0), (X[1, :, :3], 0)], {}, "--size"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises(InputError, match=message):
        read_images(source, **options)


def test_npz_faults(tmp_path):
    with pytest.raises(InputError, match="'x', 'y'"):
        read_images(npz(tmp_path, x=NHWC, y=Y))
    with pytest.raises(InputError, match="pickled"):
        read_images(npz(tmp_path, images=NHWC, labels=np.array([object()] * 150)))

    path = npz(tmp_path, np.savez, images=NHWC, labels=Y)
    whole = path.read_bytes()
    for damaged in (whole[:5000], whole[:200] + bytes(8) + whole[208:], b"<html>"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            read_images(path, first=1)

    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 32, 32)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    with pytest.raises(InputError, match="the limit is 64"):
        read_images(path)


def test_a_large_npz_is_streamed_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_RESIDENT_BYTES", 2**20)
    pixels = np.broadcast_to(np.arange(3000).astype(np.uint8)[:, None, None], (3000, 128, 128))
    path = npz(tmp_path, images=pixels)
    tracemalloc.start()
    images = read_images(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pixels.size / 4
    assert isinstance(images.store, Spool)
    assert images[2999:].pixels().unique() * 255 == 2999 % 256


def test_only_the_sample_of_a_dataset_is_fetched():
    class Broken(Dataset):
        def __len__(self):
            return 150

        def __getitem__(self, index):
            return X[index], 1 // (index - 5) * 0

    assert len(read_images(Broken(), first=5)) == 5
    with pytest.raises(InputError, match="after image 4, with ZeroDivisionError"):
        read_images(Broken())


def test_a_random_loader_is_repeatable_and_leaves_the_generators_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    def noisy(items):
        return torch.stack([x * sum(draws()) / 3 for x, _ in items]), [y for _, y in items]

    loader = DataLoader(TensorDataset(X, Y), 4, sampler=SubsetRandomSampler(range(1, 40, 4)), collate_fn=noisy)
    before = states()
    images = read_images(loader)
    assert states() == before
    assert images.labels.tolist() == [1] * 10
    draws()
    assert read_images(loader).digest() == images.digest()


def test_a_datasets_own_class_names_are_matched():
    dataset = TensorDataset(X, Y)
    dataset.class_to_idx = {"a": 0, "b": 1, "c": 2, "d": 3}
    assert read_images(Subset(dataset, [0, 1, 3]), classes=["d", "c", "b", "a"]).labels.tolist() == [3, 2, 0]


def test_tensors_need_no_image_library():
    code = (
        "import sys, torch; from stockade.files.data import read_images; read_images(torch.rand(2, 3, 4, 4));"
        "assert not {'PIL', 'pyarrow', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
