"""Find out what an attacker can do to your image classifier, and fix it."""

from stockade.core.errors import InputError, StockadeWarning

# On first use, since torch takes seconds to import and `stockade --help` should not wait for it.
lazy from stockade.commands.auditing import attack, audit
lazy from stockade.commands.certification import certify
lazy from stockade.commands.checking_up import checkup
lazy from stockade.commands.comparison import compare
lazy from stockade.commands.demonstration import demo
lazy from stockade.commands.federating import federate
lazy from stockade.commands.guarding import guard
lazy from stockade.commands.leaking import leak
lazy from stockade.commands.listing import methods
lazy from stockade.commands.marking import mark
lazy from stockade.commands.planting import plant
lazy from stockade.commands.repairing import repair
lazy from stockade.commands.scanning import scan
lazy from stockade.commands.screening import screen
lazy from stockade.commands.serving import serve
lazy from stockade.commands.stealing import steal
lazy from stockade.commands.training import train
lazy from stockade.commands.verification import verify
lazy from stockade.core.threats import L0, L1, L2, Linf
lazy from stockade.files.models import load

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
