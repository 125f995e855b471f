from fractions import Fraction
from math import comb

import pytest
import torch

from stockade.ownership.commitment import dispute
from stockade.ownership.evidence import Evidence, binomial_tail, keyed_binomial, matching, ranked


def counted(matches, trials):
    return matching(torch.arange(trials) < matches, torch.ones(trials, dtype=torch.bool))


@pytest.mark.parametrize(("least", "trials", "chance"), [(167, 256, 0.5), (51, 64, 0.5), (28, 100, 0.1)])
def test_the_fewest_matches_that_make_a_copy(least, trials, chance):
    assert keyed_binomial(counted(least, trials), chance).verdict == "copy"
    assert keyed_binomial(counted(least - 1, trials), chance).verdict == "inconclusive"
    assert keyed_binomial(counted(least, trials), chance, tests=100).verdict == "inconclusive"
    assert keyed_binomial(counted(round(trials * chance), trials), chance).verdict == "independent"


@pytest.mark.parametrize("matches", [0, 1, 30, 100])
def test_the_tail_is_exact(matches):
    exact = sum(comb(100, k) * Fraction(1, 10) ** k * Fraction(9, 10) ** (100 - k) for k in range(matches, 101))
    assert binomial_tail(matches, 100, 0.1) == pytest.approx(float(exact), rel=1e-9, abs=0)


def test_a_test_that_could_never_say_copy_clears_nobody():
    assert keyed_binomial(counted(0, 5), 0.1).verdict == "inconclusive"


def test_a_rank_counts_ties_for_the_suspect():
    others = [counted(matches, 100) for matches in range(19)]
    assert [ranked(counted(n, 100), others, "reference-models").p_value for n in (100, 18, 0)] == [0.05, 0.1, 1]
    assert ranked(counted(100, 100), others, "reference-models").verdict == "inconclusive"
    assert ranked(counted(18, 100), others, "reference-models").verdict == "independent"
    near, far = (Evidence(statistic="", value=value, lower_is_copy=True) for value in (0.1, 0.5))
    assert ranked(near, [far], "reference-models").p_value == 0.5


def test_a_dispute_goes_to_whoever_is_found_in_both_models():
    found, lost = (keyed_binomial(counted(matches, 100), 0.1) for matches in (100, 10))
    pairs = (found, lost), (lost, found), (lost, lost), (found, found)
    assert [dispute(*pair) for pair in pairs] == ["owner", "rival", "no evidence", "no evidence"]
