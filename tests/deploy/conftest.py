import os

import pytest

from tests.deploy.programs import Minio


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """The environment points at it, and at nothing else, while the module's tests run."""
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        try:
            server.start()
            yield server
        finally:
            server.stop()
