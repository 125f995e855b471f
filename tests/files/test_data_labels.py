"""Labels, class names, and CSV files of them."""

import numpy as np
import pytest
import torch
from PIL import Image

from stockade.core.errors import InputError
from stockade.core.model import Card
from stockade.files.data import read_images

IMAGENET = ("tench, Tinca tinca", "crane", "crane", "Cardigan, Cardigan Welsh corgi", "cardigan", "sea lion")


def read(labels, names=None, count=None, **options):
    source = torch.zeros(len(labels), 1, 2, 2), labels
    return read_images(source, card=Card(class_names=names), count_classes=count and (lambda _: count), **options)


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (np.array([2, 0], np.uint8), None, [2, 0]),
        (torch.tensor([[2.0], [0.0]]), None, [2, 0]),
        ([[0, 0, 1], [1, 0, 0]], None, [2, 0]),
        ([True, False], None, [1, 0]),
        (["10", "2.0", "03"], None, [10, 2, 3]),
        (np.array([b"b", b"a"]), None, [1, 0]),
        (np.array(["b", "a"], dtype=object), ("b", "a"), [0, 1]),
        (["tench, Tinca tinca", "tench", "Tinca_tinca", "Sea-Lion", "cardigan"], IMAGENET, [0, 0, 0, 5, 4]),
        (["tench, Tinca tinca"], ("goldfish", "tench"), [1]),
        (["Cat", "cat"], ("cat", "Cat"), [1, 0]),
        (["1", "0"], ("cat", "dog"), [1, 0]),
        (["3", "1"], ("1", "2", "3"), [2, 0]),
        (["0", "1"], ("1", "2", "3"), [0, 1]),
        ([1, 2], ("1", "2", "3"), [1, 2]),
    ],
)
def test_labels(labels, names, expected):
    assert read(labels, names).labels.tolist() == expected


@pytest.mark.parametrize(
    ("labels", "names", "count", "message"),
    [
        ([0, -1], None, None, r"-1 \(image 1\) is negative"),
        (["0", "-1"], None, None, "negative"),
        ([0.5, 1], None, None, "no class index"),
        ([np.nan, 1], None, None, "no class index"),
        ([[0.9, 0.1], [0, 1]], None, None, "not one-hot"),
        ([[1, 1], [0, 1]], None, None, "not one-hot"),
        ([1, 2], None, 2, "too high for 2 classes"),
        ([1, 2], ("a", "b"), None, "too high"),
        ([0], ("a", "b"), 3, "2 names, but the model has 3"),
        (["crane"], IMAGENET, None, "fits 2 classes"),
        (["CARDIGAN"], ("Cardigan", "cardigan"), None, "fits 2 classes"),
        (["apple, red"], ("apple, green", "pear"), None, "none of the model's"),
        (["A-"], ("A", "B"), None, "none of the model's"),
        (["cat", "dog"], ("feline", "canine"), 2, "none of the model's"),
        (["cat", "Cat", "dog"], None, 3, "one class"),
        (["0", "1", "NA"], None, 3, r"'NA' \(image 2\)"),
        (["a", ""], None, 2, "empty"),
        (["1", "2"], ("1", "2", "3"), 3, "could be class indices"),
    ],
)
def test_bad_labels(labels, names, count, message):
    with pytest.raises(InputError, match=message):
        read(labels, names, count, first=1)


def test_a_class_file_overrides_the_card(tmp_path):
    file = tmp_path / "classes.txt"
    file.write_bytes(b"\xef\xbb\xbf2 \r\n1\r\n0\r\n\r\n")
    images = read(["0", "1"], ("a", "b", "c"), 3, classes=file)
    assert (images.labels.tolist(), images.class_names) == ([2, 1], ("2", "1", "0"))
    with pytest.raises(InputError, match="--classes lists 3 names"):
        read([0], count=4, classes=str(file))
    file.write_text("a\n\nb\n")
    with pytest.raises(InputError, match="line 2 is empty"):
        read([0], classes=file)


@pytest.mark.parametrize(
    "text",
    [
        'cat\n"dog, wild"\n',
        '"cat",\r\n"dog, wild",\r\n,\r\n',
        "cat;\ndog, wild;",
        '0,cat\n1,"dog, wild"',
        "0: cat\n1: dog, wild",
    ],
)
def test_a_class_file_from_a_spreadsheet(tmp_path, text):
    (tmp_path / "classes.csv").write_bytes(text.encode())
    assert read([0, 1], classes=tmp_path / "classes.csv").class_names == ("cat", "dog, wild")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Class name\ncat\ndog", "heading"),
        ("id;label\n0;cat\n1;dog", "heading"),
        ("1,dog\n0,cat", "line 1 has the number 1"),
    ],
)
def test_a_class_file_never_shifts_the_names(tmp_path, text, message):
    (tmp_path / "classes.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read([0, 1], classes=tmp_path / "classes.csv")


def test_a_title_among_the_classes_is_noted_where_no_model_counts_them():
    assert "a title" in read([0, 1], classes=["Pets 2024", "cat", "dog"]).notes[-1]
    assert not read([0, 1], classes=["cat", "dog"]).notes


def test_the_stray_cell_among_indices_is_blamed():
    with pytest.raises(InputError, match="'N/A'"):
        read(["0", "N/A", "1"], ("cat", "dog"))


def with_names(folder, own, known, labels=(0, 1)):
    np.savez(folder / "a.npz", images=np.zeros((len(labels), 2, 2), np.uint8), labels=labels, class_names=own)
    return read_images(folder / "a.npz", card=Card(class_names=known))


@pytest.mark.parametrize(
    ("known", "expected", "note"),
    [
        (("dog", "cat", "emu"), [1, 0], "renumbered"),
        (("ant", "bee", "Cat", "Dog"), [2, 3], "renumbered"),
        (("kitten", "dog", "emu"), [0, 1], "no class named 'cat'"),
    ],
)
def test_integers_with_names_of_their_own(known, expected, note, tmp_path):
    images = with_names(tmp_path, ("cat", "dog", "emu"), known)
    assert (images.labels.tolist(), images.class_names) == (expected, known)
    assert note in images.notes[0]


@pytest.mark.parametrize("known", [("dog", "kitten", "emu"), ("a", "b", "c", "d")])
def test_own_names_that_contradict_the_models(known, tmp_path):
    with pytest.raises(InputError, match="'cat'"):
        with_names(tmp_path, ("cat", "dog", "emu"), known)


def test_imagenet_as_different_libraries_name_it(tmp_path):
    from timm.data import ImageNetInfo
    from torchvision.models import ResNet18_Weights

    short, long = tuple(ResNet18_Weights.DEFAULT.meta["categories"]), ImageNetInfo().label_descriptions()
    for names in (short, tuple(long)):
        assert read(["n01440764", "n02012849", "n03126707"], names).labels.tolist() == [0, 134, 517]
        assert with_names(tmp_path, long, names, range(1000)).labels.tolist() == list(range(1000))
    with pytest.raises(InputError, match="none of the model's"):
        read(["n01440764"], short[::-1])


@pytest.fixture
def table(tmp_path):
    (tmp_path / "i").mkdir()
    for level, name in enumerate(("a.png", "b, 2.png", "e\u0301.png")):
        Image.new("L", (2, 2), level).save(tmp_path / "i" / name)

    def read_table(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_images(tmp_path / "labels.csv", classes=["cat", "dog"])

    return read_table


@pytest.mark.parametrize(
    "text",
    [
        'path,label\n"i/b, 2.png",dog\ni/a.png,cat\n',
        "\ufeffPath;Label\r\ni\\b, 2.png;dog\r\n;\r\n\r\ni\\a.png; cat ;\r\n",
        "i/b, 2.png\t1\ni/a.png\t0",
        "dog;i/b, 2.png\ncat;i/a.png",
        "My test set;;\n\nCLASS;Width;File name\n1,0;2;i/b, 2.png\n0,0;2;i/a.png",
        ',image,label,class_name\n0,"i/b, 2.png",1,x\n1,i/a.png,0,y',
        "sep=;\nBild;Tier\ni/b, 2.png;dog\ni/a.png;cat",
        "mask;path;label\ni/a.png;i/b, 2.png;1\ni/a.png;i/a.png;0",
        '"i/b, 2.png" 1\ni/a.png 0',
    ],
)
def test_tables_as_people_save_them(text, table):
    images = table(text)
    assert images.files == ("i/b, 2.png", "i/a.png")
    assert images.store[:, 0, 0, 0].tolist() == images.labels.tolist() == [1, 0]


def test_a_table_of_paths_alone(table):
    images = table("path\ni/\xe9.png\ni/b, 2.png")
    assert table("id,path\n0,i/a.png").labels is None
    assert (images.labels, images.store[:, 0, 0, 0].tolist()) == (None, [2, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n\ni/gone.png,cat\ni/a.png,cat", "line 3: there is no file 'i/gone.png'"),
        ("i/gone.png,dog\ni/a.png,cat", "line 1: there is no file"),
        ("i/typo.pgn,cat\ni/a.png,cat", "line 1: there is no file"),
        ("path,label\ni/typo.pgn,dog\ni/a.png,cat", "line 2: there is no file"),
        ("path,label\ni/a.png,", "line 2 has no label"),
        ("path,label\ni/a.png,cow", r"'cow' \(.*line 2\)"),
        ("path,label\ni/a.png,2", r"line 2\) is too high"),
        ("path,label\ni/a.png,cat,dog", "line 2 has 3 cells"),
        ('path,label\ni/a.png,"cat\ni/a.png,cat', "line 2 is not valid CSV"),
        ("i/a.png,cat\ni/a.png,dog", "line 1 says 'cat'"),
        ("i/a.png,0,1", "Which column"),
        ("path,class,target\ni/a.png,0,1", "'class', 'target'"),
        ("path,label\n", "no column of image paths"),
    ],
)
def test_bad_tables(text, message, table):
    with pytest.raises(InputError, match=message):
        table(text)


def test_other_encodings_are_refused(table):
    with pytest.raises(InputError, match="UTF-8"):
        table("i/a.png,cat", "utf-16")
