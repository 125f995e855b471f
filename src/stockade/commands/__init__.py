"""The public functions. Only this package chains jobs."""

from stockade.commands.auditing import attack, audit
from stockade.commands.certification import certify
from stockade.commands.checking_up import checkup
from stockade.commands.comparison import compare
from stockade.commands.demonstration import demo
from stockade.commands.federating import federate
from stockade.commands.guarding import guard
from stockade.commands.leaking import leak
from stockade.commands.listing import methods
from stockade.commands.marking import mark
from stockade.commands.planting import plant
from stockade.commands.repairing import repair
from stockade.commands.scanning import scan
from stockade.commands.screening import screen
from stockade.commands.serving import serve
from stockade.commands.stealing import steal
from stockade.commands.training import train
from stockade.commands.verification import verify
from stockade.core.threats import L0, L1, L2, Linf
from stockade.files.models import load

__all__ = [
    "L0",
    "L1",
    "L2",
    "Linf",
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
