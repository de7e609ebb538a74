import pytest

from tests.parents import theirs


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SECATEUR_TRAIN", '{"hidden": [32, 16], "max_epochs": 6}')
    monkeypatch.setenv("SECATEUR_COMPRESS", '{"trials": 2, "effort": 0.3, "budget": 0.01}')


@pytest.fixture
def log(tmp_path):
    theirs.log().write_csv(tmp_path / "log.csv")
    return tmp_path / "log.csv"
