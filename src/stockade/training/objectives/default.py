"""The default objective."""

from dataclasses import dataclass

from stockade.training.objectives.one_step import NFgsm


@dataclass(frozen=True, kw_only=True)
class AutoAt(NFgsm):
    """The recipe that gave the most audited robustness for the time."""
