import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from stockade.auditing.adaptive import Adaptive

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

# The models are tiny, and a second thread only waits.
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def key_source():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stockade.core.keys.secrets", SimpleNamespace(token_bytes=(source := random.Random(0)).randbytes))
        yield source


@pytest.fixture(autouse=True)
def same_in_any_order(key_source):
    """For keys and fresh weights. A module's fixtures run between tests, so they are seeded on both sides."""

    def seed(number):
        key_source.seed(number)
        torch.manual_seed(number)

    seed(1)
    yield
    seed(0)


@pytest.fixture(autouse=True)
def same_draws(monkeypatch):
    """Guards and private training draw from the operating system, which would make tests differ from run to run."""
    source = random.Random(0)
    monkeypatch.setattr("stockade.core.guarded.secrets", SimpleNamespace(randbits=source.getrandbits))
    monkeypatch.setattr("stockade.privacy.secret.os", SimpleNamespace(urandom=random.Random(0).randbytes))

    def repeatably(work):
        source.seed(1)
        return work()

    return repeatably


@pytest.fixture
def short_blind_search(monkeypatch):
    """On the shaded toys a square of one colour rivals the gradient, so each closing audit would run 5,000 of them."""
    monkeypatch.setitem(Adaptive.__init__.__kwdefaults__, "queries", 200)
