import warnings

import pytest

import stockade


@pytest.fixture(autouse=True)
def without_warnings():
    with warnings.catch_warnings(action="ignore", category=stockade.StockadeWarning):
        yield
