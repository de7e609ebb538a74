"""Documents as format 1 wrote them. They must open in every later release, so never edit them."""

import polars as pl
import pytest

from secateur.labelling.checkpoint import load_checkpoint
from secateur.labelling.labelled import hash_units
from secateur.upkeep.runs import recent_runs
from secateur_core.errors import StoreError
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store

FORMAT_1 = {
    "rollout/00000001.json": """{"format": 1, "revision": 1, "time": 50.0, "salt": "ab", "incumbent": "v2",
        "arms": [{"version": "v2", "ranges": [[0, 9500]]}, {"version": "v4", "ranges": [[9500, 10000]]}],
        "shadows": ["v3"], "holdback": null, "paused_at": null, "previous": ["v1"], "sent_back": [],
        "ramp": {"candidate": "v4", "by": "job", "stages": [0.0, 0.05, 0.5], "stage": 1,
                 "stage_started": 50.0, "deadline": 900.0, "approved_stage": null},
        "salt_revision": 1, "arms_revision": 1, "action": "advance", "by": "controller", "reason": "Why.",
        "evidence": {"clicks": 3}}""",
    "exclusions/00000001.json": '{"start": 15.0, "end": 30.0, "undo": true, "format": 1}',
    "loop/checkpoint.json": """{"labelled_until": 60.0, "reread_from": 55.0, "format": 1,
        "feed": {"usual": {"requests": 9.0, "shown": 8.0, "clicked": 2.0, "clicks": 3.0, "predicted": 2.5},
                 "unjudged": {}, "unjudged_since": null,
                 "outages": [{"feed": "click", "start": 10.0, "end": 20.0}]},
        "health": {"salt_revision": 1, "arms": {}, "through": ""},
        "totals": {"v2": {"impressions": 8.0, "clicks": 3.0, "cpu_saved_seconds": 0.1}},
        "ignored_feedback": {"late": 1, "unknown": 0, "repeated": 0}}""",
    "loop/runs/00000001.json": """{"number": 1, "started": 40.0, "reason": "Why.", "source": "prometheus",
        "unknown": false, "refresh": true, "outcome": "done", "finished": 45.0, "result": "Done.",
        "parent": "v3", "version": "v4", "format": 1}""",
}


def home_with(tmp_path, documents):
    registry = Registry(Store(tmp_path))
    for key, text in documents.items():
        registry.store.put(f"{registry.prefix}/{key}", text.encode())
    return registry


def test_format_1_opens(tmp_path):
    registry = home_with(tmp_path, FORMAT_1)
    rollout, checkpoint = RolloutLog(registry).latest(), load_checkpoint(registry)
    assert (rollout.shares, rollout.rivals) == ({"v2": 0.95, "v4": 0.05}, ("v4", "v3"))
    assert (checkpoint.totals["v2"].clicks, checkpoint.excluded(registry)) == (3, [(10, 15)])
    assert recent_runs(registry)[0].version == "v4"
    assert hash_units(pl.Series(["u17"])).to_list() == [0x6D178356B574C020]


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    registry = home_with(
        tmp_path, {key: text.replace('"format": 1', '"format": 99') for key, text in FORMAT_1.items()}
    )
    for read in (
        RolloutLog(registry).latest,
        lambda: load_checkpoint(registry),
        lambda: recent_runs(registry),
    ):
        with pytest.raises(StoreError, match="Upgrade"):
            read()
