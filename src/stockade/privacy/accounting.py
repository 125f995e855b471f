"""How much noise a budget needs. The accountants are Opacus's."""

import functools
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

lazy from scipy.optimize import brentq

from stockade.core.errors import import_extra, require

Accountant = Literal["prv", "rdp"]
_MOST_NOISE, _LEAST_NOISE = 1e5, 0.05
_ORDERS = [1 + tenth / 10 for tenth in range(1, 100)] + [*range(11, 64)] + [2**power for power in range(6, 13)]
_MOST_CELLS = 4e6  # of the tighter accountant's grid, which decides its time and memory


@dataclass(frozen=True, kw_only=True)
class Budget:
    """So many Poisson samples, each with Gaussian noise, are (epsilon, delta)-DP for one added or removed image."""

    epsilon: float
    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    accountant: Accountant


def spent(noise: float, rate: float, steps: int, delta: float, accountant: Accountant, error: float = 0.01) -> float:
    """An upper bound on epsilon, or infinity where this accountant cannot give one."""
    assert isinstance(steps, int)  # a fraction gives nonsense, and no error
    ledger = import_extra("opacus.accountants", "privacy").create_accountant(accountant)
    ledger.history = [(noise, rate, steps)]
    options = {"alphas": _ORDERS} if accountant == "rdp" else {"eps_error": error}
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, RuntimeError, OverflowError):
        if math.isfinite(epsilon := float(ledger.get_epsilon(delta, **options))):
            return max(epsilon, 0.0)
    return math.inf


@functools.cache
def calibrate(epsilon: float, delta: float, rate: float, steps: int) -> Budget:
    """Nearly the least noise that keeps within epsilon. Opacus's own search is not bounded in time or memory."""
    loose = functools.cache(lambda noise: spent(noise, rate, steps, delta, "rdp"))
    require(loose(_MOST_NOISE) <= epsilon, f"No noise is enough for epsilon={epsilon:g} at this delta. Raise it.")
    noise = _least(loose, epsilon, _LEAST_NOISE, _MOST_NOISE)
    budget = functools.partial(Budget, delta=delta, sample_rate=rate, steps=steps)

    error = epsilon / 300
    tight = functools.cache(lambda noise: spent(noise, rate, steps, delta, "prv", error))
    # The grid spans a few epsilons, and its cells shrink with the error and with the root of the steps.
    cells = 2 * (3 * epsilon + 3) / error * math.sqrt(steps * math.log(12_000 / delta) / 2)
    if epsilon <= 30 and cells <= _MOST_CELLS and tight(noise) <= epsilon:
        noise = _least(tight, epsilon, 0.85 * noise, noise)
        return budget(epsilon=tight(noise), noise_multiplier=noise, accountant="prv")
    return budget(epsilon=loose(noise), noise_multiplier=noise, accountant="rdp")


def _least(cost: Callable[[float], float], most: float, low: float, high: float) -> float:
    """`high` must be affordable. So is the result, since it is one of the values that were tried."""
    affordable = [high]

    def excess(log_noise: float) -> float:
        epsilon = cost(noise := min(math.exp(log_noise), high))
        affordable.extend([noise] * (epsilon <= most))
        return math.log(min(max(epsilon / most, 1e-9), 1e9))

    with suppress(ValueError):  # even `low` is affordable
        brentq(excess, math.log(low), math.log(high), xtol=2e-3, maxiter=40, disp=False)
    return min(affordable)
