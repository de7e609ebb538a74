import pytest

from secateur_core.home.registry import Registry
from secateur_core.home.store import Store


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def registry(tmp_path):
    return Registry(Store(tmp_path / "home"), clock=Clock())
