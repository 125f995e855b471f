"""Image files, folders of them, and Parquet."""

import io
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from stockade.core.errors import InputError
from stockade.core.model import Card, Framing
from stockade.files.data import read_images


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def write(folder, *names):
    """Grey images whose level is their position in `names`."""
    for level, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level).save(folder / name, "PNG")
    return folder


def levels(images):
    return (images.pixels()[:, 0, 0, 0] * 255).round().tolist()


def hwc(images, at=0):
    return images.pixels()[at].permute(1, 2, 0).numpy()


def png(width, height, depth, colour_type, rows):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize(("colour_type", "bands", "kept"), [(0, 1, 1), (4, 2, 1), (2, 3, 3), (6, 4, 3)])
def test_16_bits_keep_their_precision(colour_type, bands, kept, tmp_path):
    values = noise(3, 5, bands, dtype=np.uint16)
    (tmp_path / "a.png").write_bytes(png(5, 3, 16, colour_type, [row.astype(">u2").tobytes() for row in values]))
    assert np.array_equal((hwc(read_images(tmp_path)) * 65535).round(), values[..., :kept])


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("P", "png"), ("CMYK", "tif"), ("1", "bmp"), ("LA", "png")]
)
def test_colour_modes(mode, suffix, tmp_path):
    image = Image.fromarray(noise(3, 5, 4)).convert("RGB" if mode in ("P", "CMYK") else "RGBA").convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    images = read_images(tmp_path, card=Card(channels=3))
    assert np.array_equal((hwc(images) * 255).round(), np.asarray(image.convert("RGB")))
    assert images.notes


def test_mixed_kinds_end_as_the_widest(tmp_path):
    grey, colour, fine = noise(3, 5), noise(3, 5, 3), noise(3, 5, dtype=np.uint16)
    Image.fromarray(grey).save(tmp_path / "a.png")
    assert read_images(tmp_path).shape == (1, 3, 5)
    for name, values in (("b.png", colour), ("c.tif", fine), ("d.png", grey)):
        Image.fromarray(values).save(tmp_path / name)
    images = read_images(tmp_path)
    assert images.shape == (3, 3, 5)
    for at, expected in enumerate(
        (grey[..., None] / 255, colour / 255, fine[..., None] / 65535, grey[..., None] / 255)
    ):
        assert np.allclose(hwc(images, at), expected, atol=1e-7, rtol=0)
    as_grey = hwc(read_images(tmp_path, card=Card(channels=1)), 1)[..., 0]
    assert np.array_equal((as_grey * 255).round(), np.asarray(Image.fromarray(colour).convert("L")))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_orientation(suffix, tmp_path):
    stored, exif = noise(3, 5, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.array_equal((hwc(read_images(tmp_path)) * 255).round(), np.rot90(stored, -1))


@pytest.mark.parametrize("shape", [(61, 90), (77, 40), (13, 13)])
@pytest.mark.parametrize(("size", "crop"), [((24, 24), 0.875), ((21, 21), 0.95), ((16, 27), 0.9), ((24, 24), 1.15)])
def test_cropping_equals_timm(shape, size, crop, tmp_path):
    from timm.data import create_transform

    image = Image.fromarray(noise(*shape, 3))
    image.save(tmp_path / "a.png")
    card = Card(framing=Framing(size=(99, 99), crop=crop, interpolation="bicubic"))
    images = read_images(tmp_path, card=card, size=size)
    expected = create_transform(size, crop_pct=crop, interpolation="bicubic", normalize=False)(image)
    assert torch.equal(images.pixels()[0], expected / 255)
    assert f"resized to {size[0]}x{size[1]}" in images.notes[0]


def test_mixed_sizes_need_a_size(tmp_path):
    wide, fitting = noise(4, 9), noise(5, 6)
    Image.fromarray(wide).save(tmp_path / "a.png")
    Image.fromarray(fitting).save(tmp_path / "b.png")
    with pytest.raises(InputError, match=r"a\.png is 4x9 and .*b\.png is 5x6.*--size"):
        read_images(tmp_path)
    stretched = np.asarray(Image.fromarray(wide).resize((6, 5), Image.BILINEAR))
    assert np.array_equal(read_images(tmp_path, size=(5, 6)).store[:, 0], [stretched, fitting])
    assert np.array_equal(read_images(tmp_path, card=Card(framing=Framing(size=(5, 6), crop=0.5))).store[1, 0], fitting)


def test_a_folder_as_it_really_is(tmp_path):
    write(tmp_path, "cafe\u0301/b 1.PNG", "cafe\u0301/deep/a.unusual", "dog/a.png", "__MACOSX/dog/a.png", "dog/._a.png")
    for clutter in (".DS_Store", "dog/Thumbs.db", "README", "dog/notes.txt"):
        (tmp_path / clutter).write_text("clutter")
    images = read_images(str(tmp_path), card=Card(class_names=("dog", "missing", "caf\xe9")), count_classes=lambda _: 3)
    assert images.files == ("cafe\u0301/b 1.PNG", "cafe\u0301/deep/a.unusual", "dog/a.png")
    assert levels(images) == [0, 1, 2]
    assert images.labels.tolist() == [2, 2, 0]
    assert images.notes == ("Files that are not images were skipped: 'README', 'dog/notes.txt'.",)
    assert read_images(tmp_path / "dog").labels is None


def test_sorted_order_comes_from_the_whole_folder(tmp_path):
    write(tmp_path, "b/1.png", "c/1.png")
    with pytest.raises(InputError, match=r"2 classes.*model has 3.*--classes"):
        read_images(tmp_path, count_classes=lambda _: 3)
    (tmp_path / "a").mkdir()
    (tmp_path / "c/1.png").write_text("outside the sample, so never decoded")
    images = read_images(tmp_path, first=1, count_classes={(1, 4, 4): 3}.__getitem__)
    assert (images.labels.tolist(), images.class_names) == ([1], ("a", "b", "c"))
    assert "sorted order" in images.notes[0]


def test_numbered_folders(tmp_path):
    write(tmp_path, *(f"{number}/a.png" for number in range(11)))
    images = read_images(tmp_path)
    assert images.labels.tolist() == levels(images)
    as_trained = tuple(sorted(map(str, range(11))))
    assert read_images(tmp_path, card=Card(class_names=as_trained)).labels.tolist() == list(range(11))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((), "no images"),
        (("cat/a.png", "stray.png"), "'stray.png' outside"),
        (("train/cat/a.png", "test/cat/a.png"), "splits"),
        (("test/cat/a.png",), "splits"),
    ],
)
def test_bad_folders(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_images(write(tmp_path, *names))


def test_a_class_may_be_called_train(tmp_path):
    assert read_images(write(tmp_path, "bus/a.png", "train/a.png")).class_names == ("bus", "train")


def test_bad_links(tmp_path):
    link = write(tmp_path, "cat/a.png") / "cat/link"
    for target, message in ((tmp_path, "folder above"), (tmp_path / "gone", "broken link")):
        link.symlink_to(target)
        with pytest.raises(InputError, match=message):
            read_images(tmp_path)
        link.unlink()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (png(4, 4, 8, 0, [bytes(row) for row in noise(4, 4)])[:-28], "could not be decoded"),
        (png(9000, 9000, 8, 0, []), "80,000,000"),
        (png(90000, 90000, 8, 0, []), "exceeds limit"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n%%EndComments\n", "known format"),
    ],
    ids=["empty", "cut-short", "large", "bomb", "postscript"],
)
def test_one_bad_file_is_named(content, message, tmp_path):
    (write(tmp_path, "a.png", "c.png") / "b.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"b\.png .*{message}"):
        read_images(tmp_path)


def shard(path, shades, labels, names=("cat", "dog", "emu")):
    cells = []
    for shade in shades:
        Image.new("L", (4, 4), shade).save(encoded := io.BytesIO(), "PNG")
        cells.append({"bytes": encoded.getvalue(), "path": f"{shade}.png"})
    features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table(
        {"img": cells, "label": labels}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pq.write_table(table, path, row_group_size=3)
    return path


def test_parquet_shards(tmp_path):
    first = shard(tmp_path / "test-0.parquet", range(10), [0, 1] * 5)
    shard(tmp_path / "test-1.parquet", range(10, 20), [0, 1] * 5)
    images = read_images(tmp_path, limit=6)
    indices = images.indices.tolist()
    assert min(indices) < 10 <= max(indices)
    assert levels(images) == indices
    assert images.files == tuple(f"{index}.png" for index in indices)
    assert images.labels.tolist() == [index % 2 for index in indices]
    assert images.class_names == ("cat", "dog", "emu")
    assert read_images(first, first=2, classes=["emu", "dog", "cat"]).labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("name", "labels", "names", "message"),
    [
        ("train-0", [0], ("cat", "dog", "emu"), "several splits"),
        ("test-1", [0], ("dog", "cat", "emu"), "differ"),
        ("test-1", [-1], ("cat", "dog", "emu"), "negative"),
        ("test-1", [None], ("cat", "dog", "emu"), "no label"),
    ],
)
def test_bad_shards(name, labels, names, message, tmp_path):
    shard(tmp_path / "test-0.parquet", [0], [0])
    shard(tmp_path / f"{name}.parquet", [1], labels, names)
    with pytest.raises(InputError, match=message):
        read_images(tmp_path)


def test_damaged_parquet(tmp_path):
    (tmp_path / "a.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"a\.parquet is damaged"):
        read_images(tmp_path)
