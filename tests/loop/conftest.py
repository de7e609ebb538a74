import itertools
import time
from types import SimpleNamespace

import pytest

from secateur.simulation.backtest import Rehearsal
from secateur.simulation.traffic import as_rows
from secateur.simulator import Simulator, World
from secateur_core.settings import load_settings
from tests.loop.shop import Shop

SMALL = {
    "train": {"hidden": [32, 16], "max_epochs": 5},
    "compress": {"budget": 0.01, "trials": 2, "effort": 0.1},
}
WORLD = World(users=400, items=80, zipf=0.3, click_delay=0.05, shift=0.6)


@pytest.fixture
def open_shop(tmp_path, monkeypatch):
    shops, salts = [], itertools.count()
    monkeypatch.setattr(
        "secateur_core.home.rollout.secrets", SimpleNamespace(token_hex=lambda _: str(next(salts)))
    )

    def open_one(**settings):
        shops.append(Shop(tmp_path / f"home-{len(shops)}", **settings))
        return shops[-1]

    yield open_one
    for shop in shops:
        shop.engine.close()


@pytest.fixture
def shop(open_shop):
    return open_shop()


@pytest.fixture(scope="session")
def trained_home(tmp_path_factory):
    """A really trained v1, with its compressed v2 live. Copy it before use."""
    home = tmp_path_factory.mktemp("trained")
    rehearsal = Rehearsal(home, load_settings(**SMALL), time.time())
    rehearsal.go_live(as_rows(Simulator(WORLD, rehearsal.clock).log(20_000, over=1.0)))
    rehearsal.engine.close()
    return home
