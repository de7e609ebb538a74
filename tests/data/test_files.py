import os
import subprocess
import sys

import pytest

from secateur_core.files import replacing, scratch_folder

KILLED = """
import os, sys
from secateur_core.files import scratch_folder
with scratch_folder(sys.argv[1]) as folder:
    (folder / "rows").write_text("a copy of the log")
    os._exit(9)
"""


def test_a_killed_commands_scratch_folder_goes_and_a_running_ones_stays(tmp_path):
    (tmp_path / "another-programs").mkdir()
    with scratch_folder(tmp_path) as running:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path])
        folders = list(tmp_path.iterdir())
        assert len(folders) == 3
        for folder in folders:
            os.utime(folder, (0, 0))
        with scratch_folder(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {running, new, tmp_path / "another-programs"}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "scores.csv").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(path) as partial:
        partial.write_text("half")
        raise ZeroDivisionError
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
