import json
import tarfile
from pathlib import Path

import pytest

from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from tests.formats.contents import START


@pytest.fixture(params=[1])
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"home-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads(Path(__file__).with_name(f"home-{request.param}.json").read_text())
    return Registry(Store(tmp_path / "home"), clock=lambda: START + 500), expected
