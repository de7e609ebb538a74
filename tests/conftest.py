import os

import pytest
from hypothesis import settings

import secateur_core  # noqa: F401  (switches telemetry off)

pytest.register_assert_rewrite("tests.loop.fleet")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_outside_settings():
    for name in [name for name in os.environ if name.startswith("SECATEUR_")]:
        del os.environ[name]


_SLOWEST = (
    "test_demo",
    "test_jobs",
    "test_commands",
    "test_reprune",
    "test_chain",
    "test_backtest",
    "test_ads_log",
)


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that both workers finish together."""
    items.sort(
        key=lambda item: _SLOWEST.index(item.path.stem) if item.path.stem in _SLOWEST else len(_SLOWEST)
    )
