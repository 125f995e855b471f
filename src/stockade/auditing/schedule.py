"""The searches that the default audit is made of."""

from dataclasses import replace

from stockade.auditing.climbs import Climb
from stockade.core.threats import Threat

OPENING = Climb(name="Gradient steps towards the nearest wrong class", steps=3, start="clean", size=1.5)
_LADDER = (
    Climb(name="A gradient step towards each wrong class", steps=1, start="clean"),
    Climb(name="Steps along smoothed gradients", steps=6, start="best", softness=0.2),
    Climb(name="Steps along heavily smoothed gradients", steps=10, start="random", softness=1),
    Climb(name="Fine steps in full precision", steps=16, start="best", size=0.7, momentum=0.3, exact=True),
)
# On a nearly linear model the best L1 point is a corner of the ball, which small steps only creep towards.
_LEAP = Climb(name="Leaps to a corner of the budget", steps=3, start="best", size=1000, exact=True)
_RESTART = Climb(name="Restarts and longer runs", steps=40, start="random", exact=True)
# A smooth loss needs true gradients followed to the very top. A rugged one needs many views and many starts.
SMOOTH_RESTARTS = (
    replace(_RESTART, size=1.3, momentum=0.4),
    replace(_RESTART, size=0.7, softness=0.3, steps=20),
    replace(_RESTART, size=1, steps=60),
    replace(_RESTART, size=0.3, start="best"),
)
RUGGED_RESTARTS = (
    replace(_RESTART, size=0.7, softness=0.3),
    replace(_RESTART, size=1.3, momentum=0.4, roam=3, steps=30),
    replace(_RESTART, size=0.3, softness=0.1, start="best"),
    replace(_RESTART, size=1, softness=1),
    replace(_RESTART, size=1.5, momentum=0.5, softness=0.3, roam=3, steps=30),
)
TRANSFER = Climb(name="Transfer from another model", steps=20, start="clean", momentum=0.8)


def pace(threat: Threat) -> int:
    """A factor on the number of steps. Sparse solutions settle slowly."""
    return 2 if threat.norm == "l1" else 1


def ladder(threat: Threat) -> tuple[Climb, ...]:
    rungs = tuple(replace(climb, steps=pace(threat) * climb.steps) for climb in _LADDER)
    return (*rungs, _LEAP) if threat.norm == "l1" else rungs
