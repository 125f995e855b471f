"""Find out what an attacker can do to your image classifier, and fix it."""

import importlib
from typing import TYPE_CHECKING

from stockade.core.errors import InputError, StockadeWarning

if TYPE_CHECKING:
    from stockade.commands import (
        L0,
        L1,
        L2,
        Linf,
        attack,
        audit,
        certify,
        checkup,
        compare,
        demo,
        federate,
        guard,
        leak,
        load,
        mark,
        methods,
        plant,
        repair,
        scan,
        screen,
        serve,
        steal,
        train,
        verify,
    )

__version__ = "0.1.0"
__all__ = [
    "L0",
    "L1",
    "L2",
    "InputError",
    "Linf",
    "StockadeWarning",
    "attack",
    "audit",
    "certify",
    "checkup",
    "compare",
    "demo",
    "federate",
    "guard",
    "leak",
    "load",
    "mark",
    "methods",
    "plant",
    "repair",
    "scan",
    "screen",
    "serve",
    "steal",
    "train",
    "verify",
]


def __getattr__(name: str) -> object:
    # On first use, since torch takes seconds to import and `stockade --help` should not wait for it.
    if name not in __all__:
        raise AttributeError(f"module 'stockade' has no attribute {name!r}")
    return getattr(importlib.import_module("stockade.commands"), name)


def __dir__() -> list[str]:
    return __all__
