from types import SimpleNamespace

import pytest

from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from tests.ranking.small import finish, shop_log, start


@pytest.fixture(scope="session")
def compressed(tmp_path_factory):
    """A home in which `secateur compress` made v1 and v2. Tests that write take a copy."""
    folder = tmp_path_factory.mktemp("compressed")
    log, home = folder / "clicks.csv", folder / "home"
    shop_log().write_csv(log)
    result, _ = finish(start("compress", log, "--label", "click", "--unit", "user", "--home", home, "--json"))
    return SimpleNamespace(log=log, home=home, result=result, registry=Registry(Store(home)))
