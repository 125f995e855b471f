"""The one error that blames the input, and the small checks that raise it."""

import importlib
import math
import sys
from types import ModuleType

EXTRAS = {  # as in pyproject.toml
    "timm": ["timm>=1.0"],
    "transformers": ["transformers>=5.0"],
    "privacy": ["opacus>=1.5"],
    "flower": ["flwr>=1.42"],
    "serve": ["fastapi>=0.115", "uvicorn>=0.30"],
    "parquet": ["pyarrow>=15"],
}


class InputError(ValueError):
    """Bad input. The message names the cause and the fix, in a line or two."""


class DiskError(InputError):
    """Something could not be written, as a rule for lack of space."""


class StockadeWarning(UserWarning):
    """A reason to doubt a result. The report lists it too."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_positive(method: object, *options: str, or_zero: bool = False) -> None:
    """Check numeric options of a method. None, which asks for a derived default, passes."""
    for option in options:
        value = getattr(method, option)
        if value is not None and not (math.isfinite(value) and (value > 0 or (or_zero and value == 0))):
            bound = "0 or more" if or_zero else "above 0"
            raise InputError(f"{type(method).__name__}: {option} must be {bound}, not {value}.")


def first_line(error: BaseException) -> str:
    """Someone else's error, short enough to quote inside one of ours."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Not stockade[extra]: pip could take that for some other package of this name on an index.
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        wanted = " ".join(f'"{requirement}"' for requirement in EXTRAS[extra])
        raise InputError(
            f"This needs {error.name}, from the extra {extra!r}. Run: {python} -m pip install {wanted}"
        ) from error
