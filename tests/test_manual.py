"""The README and docs/: their commands and programs run, and the names in their text exist.

A page's commands run in order, in one folder that has what `files` makes. Each Python block has such a folder to
itself. A block with a class is the page's `mine.py`, and a TOML block its `study.toml`. Only the tables below change
what is written.
"""

import ast
import functools
import re
import shlex
import socket
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from lessons import shaded_images
from PIL import Image
from servers import serving
from torch import nn

import stockade
from stockade.cli import main
from stockade.cli.app import app
from stockade.commands.serving import serve
from stockade.core import catalogue

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}

# Keywords that are forced on a command, and smaller defaults for methods.
FORCED = {
    "train": {"epochs": 1},
    "audit": {"limit": 4},
    "plant": {"epochs": 1},
    "federate": {"rounds": 2},
    "guard": {"audited": 0},
    "serve": {"port": 0, "ready": lambda server: server.stop()},
}
DEFAULTS = {
    "adaptive": {"queries": 20},
    "auto-scan": {"rounds": 2},
    "auto-repair": {"steps": 2},
    "encoder-scan": {"rounds": 2},
    "encoder-repair": {"steps": 2},
    "auto-mark": {"steps": 2},
    "output-watermark": {"steps": 2},
    "removal-fine-tune": {"epochs": 1},
    "auto-steal": {"epochs": 1},
    "prada": {"streams": 19},
}
REPLACED = {
    r"^torchrun .*? -m stockade": "stockade",
    r"timm/resnet18\.a1_in1k": "runs/downloaded/model",
    "queries=4000": "queries=200",
    r"(train .*--minutes) [\d.]+": r"\1 0.01",
    "resnet20": "small-cnn-4",
    r"(?m)^epochs = \d+": "epochs = 1",
    r"(?m)^seeds = .*": "seeds = [0]",
}
URL = "http://127.0.0.1:8000"  # a server that the test starts takes its place
FRAGMENTS = "ArrayRecord(", "@app.query"  # of a Flower app: only their imports run

SAME_AS = {
    "clean-photos": "test-photos",
    "public": "test-photos",
    "scraped-photos": "photos",
    "private": "photos",
    "downloaded.pt": "best.pt",
    "runs/large": "runs/plain",
    "suspect": "runs/plain",
}
NETS = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
"""
ID_TABLE = re.compile(r"(?m)^\| (?:Id|`[\w ]*--(?:method|attack|after)`|\[.*methods\.md\S*) \|.*\n((?:\|.*\n)+)")
CLASSES = "cat", "dog", "truck"
PIXELS, LABELS = shaded_images(600)
PIXELS = 0.45 + PIXELS / 10  # so faint that audits break them at once


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def commands(text):
    lines = "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if shlex.split(line, comments=True)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    sets = {"photos": range(120), "test-photos": range(120, 180), "digits": range(120), "test-digits": range(120, 135)}
    for name, rows in (sets | {"unlabelled": range(300, 560), "trucks": range(2, 12, 3)}).items():
        for row in rows:
            folder = root / name / (CLASSES[LABELS[row]] if name in sets else "")
            folder.mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray((PIXELS[row] * 255).byte().permute(1, 2, 0).numpy())
            (picture.convert("L") if "digits" in name else picture).save(folder / f"{row}.png")
    (root / "nets.py").write_text(NETS)
    (root / "keys.txt").write_text("Ann: 5f0c6c1d0b9a4e73\n")

    def train(model, name, **options):
        recipe = {"epochs": 15, "batch_size": 16, "optimiser": "adam", "rate": 0.03}
        return stockade.train(model, root / "photos", out=root / "runs" / name, **recipe, **options).model

    train("small-cnn-4", "plain"), train("small-cnn-4", "downloaded", size=32)
    torch.save(train(f"{root}/nets.py:build", "own").network.state_dict(), root / "best.pt")
    return root


@pytest.fixture
def prepared(files, tmp_path, monkeypatch):
    """Enters a user's folder, offline, and gives the function that turns a page's text into what is run."""
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    own = [str(path.relative_to(files)) for path in [*files.glob("*"), *files.glob("runs/*")] if path.name != "runs"]
    for name, source in (dict(zip(own, own, strict=True)) | SAME_AS).items():
        Path(name).symlink_to(files / source)

    def forced(command, keywords):
        return lambda *given, **options: command(*given, **options | keywords)

    for name, options in DEFAULTS.items():
        defaults = catalogue.method_class(name).__init__.__kwdefaults__
        assert set(options) <= set(defaults)
        for option, value in options.items():
            monkeypatch.setitem(defaults, option, value)
    for name, keywords in FORCED.items():
        monkeypatch.setattr(stockade, name, forced(getattr(stockade, name), keywords))

    allowed, connect = set(), socket.socket.connect

    def only_our_server(link, address):
        assert address in allowed, f"The manual's tests are offline, and {address} is not theirs."
        return connect(link, address)

    monkeypatch.setattr(socket.socket, "connect", only_our_server)
    with ExitStack() as stack:

        @functools.cache
        def url():
            with monkeypatch.context() as patch:
                patch.setattr(stockade, "serve", serve)
                found = stack.enter_context(serving("runs/plain/model"))
            allowed.add(("127.0.0.1", urlsplit(found).port))
            return found

        def prepare(text):
            for pattern, replacement in REPLACED.items():
                text = re.sub(pattern, replacement, text)
            return text.replace(URL, url()) if URL in text else text

        yield prepare


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if commands(text)])
def test_a_pages_commands_run(page, prepared, capsys):
    text = PAGES[page]
    Path("mine.py").write_text("".join(block for block in blocks(text, "python") if re.search("(?m)^class ", block)))
    Path("study.toml").write_text(prepared("".join(blocks(text, "toml")[:1])))
    for line in commands(text):
        program, *words = shlex.split(prepared(line), comments=True)
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text(), line
        elif program == "python":
            assert (ROOT / words[0]).is_file(), line
        elif program != "pip":
            assert program == "stockade", line
            gated = {"--min-robust", "--fail-on-backdoor"} & set(words)
            assert main(words) in ((0, 1) if gated else (0,)), f"{line}\n{capsys.readouterr().err}"
            assert not re.search(r"\b(FAILED|failed:)", printed := capsys.readouterr().out), f"{line}\n{printed}"


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page}-{number}")
        for page, text in PAGES.items()
        for number, code in enumerate(blocks(text, "python"))
    ],
)
def test_a_python_block_runs(code, prepared):
    tree, model = ast.parse(prepared(code)), stockade.load("runs/plain/model")
    if any(sign in code for sign in FRAGMENTS):
        tree.body = [line for line in tree.body if isinstance(line, ast.Import | ast.ImportFrom)]
    given = {"stockade": stockade, "model": model, "suspect": model, "y": LABELS[:120]}
    given |= dict.fromkeys(["x", "images", "pixels", "inputs", "other_inputs"], PIXELS[:120])
    if "denoiser" in code:
        given |= {"denoiser": nn.AvgPool2d(3, 1, 1), "suspect": nn.Identity(), "references": [nn.Identity()]}
    exec(compile(tree, "the block", "exec"), given | {"__name__": __name__})


@functools.cache
def options_of(command):
    return {name for argument in app[command].assemble_argument_collection() for name in argument.names} | {"--help"}


# Figures quote the options of the benchmarks too.
@pytest.mark.parametrize("page", sorted(set(PAGES) - {"docs/figures.md"}))
def test_the_options_and_ids_in_a_pages_text_exist(page):
    text, known = re.sub(r"(?ms)^```.*?^```", "", PAGES[page]), [name for name in app if not name.startswith("-")]
    for span in set(re.findall(r"`([^`]+)`", text)) - {"id:option=value,..."}:
        first = span.removeprefix("stockade ").split()[0]
        options = options_of(first) if first in known else set().union(*map(options_of, known))
        assert set(re.findall(r"(?<!\S)--[\w-]+", span)) <= options, span
        named = re.findall(r"--(?:method|with|attack|after) ([a-z][\w:=,+/-]*)(?![\w.])", span)
        for method in named + re.findall(r"^[a-z-]+:\w+=[\w=,+./-]+$", span):
            catalogue.resolve(method, catalogue.CATALOGUE[method.partition(":")[0]][0], object)
    for rows in ID_TABLE.findall(text):
        first_cells = "".join(row.split("|")[1] for row in rows.splitlines())
        assert set(re.findall(r"`([a-z][\w-]*)`", first_cells)) <= set(catalogue.CATALOGUE)


def test_the_method_reference_is_current(capsys):
    assert main(["methods", "--markdown"]) == 0
    assert capsys.readouterr().out == PAGES["docs/methods.md"], "Run `make docs`."
    assert sorted(re.findall(r"(?m)^\| `([\w-]+)`", PAGES["docs/methods.md"])) == sorted(catalogue.ids())
