import dataclasses

import pytest
import torch

import stockade
from stockade.attacks.pgd import Pgd
from stockade.core import catalogue
from stockade.core.problem import Attack


def attack(text):
    return catalogue.resolve(text, "attack", Attack)


def test_options_are_read_by_type():
    assert attack("PGD:steps=40, step-size=2/255,loss=margin,stop_early=False") == Pgd(
        steps=40, step_size=2 / 255, loss="margin", stop_early=False
    )


@pytest.mark.parametrize("name", catalogue.ids())
def test_every_method_is_a_frozen_value_that_can_be_named_again(name):
    method = catalogue.method_class(name)()
    assert catalogue.resolve(catalogue.spell(method), catalogue.CATALOGUE[name][0], object) == method
    assert method.__dataclass_params__.frozen
    assert all(field.kw_only for field in dataclasses.fields(method))
    assert name in [entry["id"] for entry in stockade.methods()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pdg", "Did you mean pgd"),
        ("fast-at", "role objective"),
        ("pgd:step=3", "It has: steps"),
        ("pgd:steps", "option=value"),
        ("pgd:steps=2.5", "whole number"),
        ("pgd:steps=0", "above 0"),
        ("pgd:steps=1,steps=2", "twice"),
        ("pgd:loss=mse", "one of ce, margin, kl"),
        ("absent.py:Mine", "no Python file"),
        (Pgd, "perturb"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(stockade.InputError, match=message):
        attack(text)


def test_a_users_method_is_told_apart_by_all_its_settings():
    @dataclasses.dataclass
    class Mine:
        setting: object

    settings = [(1, 2), (1, 3), torch.ones(2), torch.zeros(2), Pgd(), Pgd(steps=1), {"a": 1}, {"a": 2}]
    assert len({catalogue.fingerprint(Mine(setting)) for setting in settings * 2}) == len(settings)
