"""Reading weights from a file that nobody vouches for, and loading them wholly or not at all."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
lazy from safetensors.torch import load_file

from stockade.core.errors import InputError, first_line, require

MAX_BYTES = 2**35  # of a weights file, unpacked

# What DataParallel, Opacus and torch.compile put into the names of the network that they wrap.
_WRAPPERS = ("module", "_module", "_orig_mod")

# What training scripts often save beside the weights. Each is read as an _Ignored, so none of its code runs.
_BOOKKEEPING = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
)

_OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # such a file begins with this, pickled
_USUAL_HEADS = r"(fc|head|heads|classifier|cls_classifier)(\.\w+)?"


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Tensor]  # under names free of wrappers
    origin: str  # as --weights would name it

    @classmethod
    def of(cls, state: Mapping[str, Tensor], origin: str) -> Checkpoint:
        names = _unwrap(state)
        if any(name.startswith("module.") for name in state):
            names.pop("n_averaged", None)  # the counter of torch's AveragedModel, which is a wrapper too
        return cls({plain: state[name] for plain, name in names.items()}, origin)

    def head_size(self, layer: str = _USUAL_HEADS) -> int | None:
        """The number of outputs of the last layer whose name matches the pattern `layer`."""
        names = [
            name for name, value in self.state.items() if re.fullmatch(rf"{layer}\.weight", name) and value.ndim > 1
        ]
        return len(self.state[max(names)]) if names else None

    def load_into(self, network: nn.Module) -> nn.Module:
        """Fill every weight of `network` and use every tensor, or raise. After an error, discard the network."""
        wanted = network.state_dict(keep_vars=True)
        names = _unwrap(wanted)
        given = {names.get(name, name): value for name, value in self.state.items()}

        # Tied weights are one tensor under several names, of which a file may hold only one.
        sources = {id(wanted[name]): value for name, value in given.items() if name in wanted}
        for name, target in wanted.items():
            if isinstance(target, nn.Parameter) and id(target) in sources:
                value = given.setdefault(name, sources[id(target)])
                if value is not sources[id(target)] and not torch.equal(value, sources[id(target)]):
                    raise self.misfit(f"the network ties {name} to another weight, but the two differ here")
                if target.is_floating_point() and not value.is_floating_point():
                    raise self.misfit(f"{name} holds {value.dtype} values, and quantised weights are not supported")

        wanted.clear()  # reused, since it carries the layer versions that some layers check on loading
        wanted.update(given)
        try:
            missing, unexpected = network.load_state_dict(wanted, strict=False)
        except RuntimeError as error:
            lines = str(error).splitlines()
            raise self.misfit(lines[min(1, len(lines) - 1)].strip(" \t.")) from error  # the first line is a heading
        self.require_match(missing, unexpected)
        return network

    def require_match(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        # Old checkpoints lack batch norm's step counter, which no prediction depends on.
        missing = [name for name in missing if not name.endswith("num_batches_tracked")]
        if not (missing or unexpected):
            return
        for part in sorted({name.partition(".")[0] for name in unexpected}):
            if missing and all(f"{part}.{name}" in self.state for name in missing):
                choice = f"{self.origin}{':' if Path(self.origin).exists() else '.'}{part}"
                raise InputError(
                    f"The network's weights lie under {part!r} in {self.origin}. Take them with --weights {choice}, "
                    "and give --mean and --std if the code around them normalised."
                )
        problems = [
            f"{len(names)} {kind} (such as {min(names)})"
            for kind, names in (("missing", missing), ("left over", unexpected))
            if names
        ]
        raise self.misfit(f"of the tensors, {' and '.join(problems)}")

    def misfit(self, reason: str) -> InputError:
        return InputError(
            f"The weights in {self.origin} do not fit the network: {reason}. "
            "Name the architecture that they were trained with in --model."
        )


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Read `file`, or `file:key` where the file holds several sets of weights. Nested keys are joined by dots."""
    file, key = str(name), ""
    if not Path(file).expanduser().exists() and ":" in file:
        file, _, key = file.rpartition(":")
    path = Path(file).expanduser()
    require(path.is_file(), f"There is no weights file {name}. Check the path.")
    found = dict(_state_dicts(_read(path)))
    require(found, f"{file} holds no state dict. Save one with torch.save(model.state_dict(), path).")

    if not key:
        sizes = {key: sum(value.numel() for value in state.values()) for key, state in found.items()}
        # Far smaller ones belong to a loss or a random generator.
        key, *rivals = (key for key, size in sizes.items() if 2 * size >= max(sizes.values()))
        choices = " or ".join(f"{file}:{choice}" for choice in (key, *rivals))
        require(not rivals, f"{file} holds several sets of weights. Choose one with --weights {choices}")
    # A key may reach into a state dict, as `state_dict.model` does for names that begin with `model.`.
    chosen = found.get(key) or {
        full.removeprefix(f"{key}."): state[name]
        for outer, state in found.items()
        for plain, name in _unwrap(state).items()
        if (full := f"{outer}.{plain}".lstrip(".")).startswith(f"{key}.")
    }
    require(chosen, f"{file} has no weights under {key!r}. It has them under: {', '.join(found) or 'no key'}.")
    _check_size(sum(value.numel() * value.itemsize for value in chosen.values()), path)  # views can repeat a few bytes
    return Checkpoint.of(chosen, f"{path}:{key}" if key else str(path))


def _check_size(size: int, path: Path) -> None:
    require(
        size <= MAX_BYTES,
        f"{path} unpacks to {size / 2**30:,.0f} GiB; the limit is {MAX_BYTES >> 30}. Save the model's weights alone.",
    )


class _Ignored:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    is_safetensors = start[7:9] == b"\0{"  # the length of a JSON header, then the header
    if not is_safetensors:
        require(start, f"{path} is empty. Download or copy it again.")
        require(
            not start.startswith(b"version https://git-lfs"),
            f"{path} is a Git LFS pointer, not the weights. Fetch them with: git lfs pull",
        )
        require(
            not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"),
            f"{path} is an HTML page, not weights. Download them again, from the link to the raw file.",
        )
    _check_size(path.stat().st_size, path)
    try:
        if is_safetensors:
            return load_file(path)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                _check_size(sum(member.file_size for member in archive.infolist()), path)
        ignored: list[Any] = [(_Ignored, name) for name in _BOOKKEEPING]
        with (
            path.open("rb") as file,
            torch.serialization.safe_globals(ignored),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # a damaged file can raise almost anything
        raise InputError(f"{path} {_diagnose(error, start)}") from error


def _diagnose(error: Exception, start: bytes) -> str:
    resave = "If you trust it, open it yourself and save only the weights: torch.save(model.state_dict(), path)."
    if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
        return f"holds a whole pickled model or other objects ({match[1]}), and reading those could run code. {resave}"
    if _OLD_FORMAT in start and "zipfile format" in str(error):
        return f"is in the format from before PyTorch 1.6, which PyTorch no longer reads safely. {resave}"
    if "TorchScript" in str(error):
        return f"is a TorchScript program, and stockade runs no code from a weights file. {resave}"
    # PyTorch's own advice for a file that it cannot unpickle is to read it unsafely.
    detail = "" if "weights_only" in str(error) else f" ({first_line(error)[:100]})"
    return f"is cut short, damaged, or neither safetensors nor a PyTorch checkpoint{detail}. Download or copy it again."


def _state_dicts(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    """Every mapping from names to tensors, with the keys that lead to it."""
    # An optimiser's state is keyed by number. The depth is bounded since a pickle can contain itself.
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content) or len(keys) > 3:
        return
    if content and all(isinstance(value, Tensor) for value in content.values()):
        yield ".".join(keys), content
    for key, value in content.items():
        yield from _state_dicts(value, (*keys, key))


def _unwrap(names: Collection[str]) -> dict[str, str]:
    """Each name without its wrappers, mapped to the name as it stands. Names that would collide stay as they are."""
    plain = {".".join(part for part in name.split(".") if part not in _WRAPPERS): name for name in names}
    return plain if len(plain) == len(names) else {name: name for name in names}
