import itertools
import warnings

import pytest
from owned import key

import stockade
from stockade.core.keys import Key


@pytest.fixture(autouse=True)
def same_keys(monkeypatch):
    numbers = itertools.count(100)
    monkeypatch.setattr(Key, "fresh", lambda: key(next(numbers)))
    with warnings.catch_warnings(action="ignore", category=stockade.StockadeWarning):
        yield
