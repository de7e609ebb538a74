"""The job on really trained models, with rows from `ingest` and a reading that the test chooses."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys

import polars as pl
import pytest

from secateur.labelling.exclusions import Exclusion, add_exclusion
from secateur.monitoring.metrics import exposition
from secateur.monitoring.overview import look
from secateur.simulation.backtest import Clock
from secateur.simulation.traffic import as_rows
from secateur.simulator import DAY, Simulator
from secateur.upkeep.candidate import CandidateMaker
from secateur.upkeep.fresh_rows import default_parent
from secateur.upkeep.reading import Reading
from secateur.upkeep.refresh.job import refresh_now
from secateur.upkeep.reprune import reprune
from secateur.upkeep.runs import recent_runs
from secateur.upkeep.training_rows import gather, ingest
from secateur_compress import jobs
from secateur_compress.jobs import train_parent
from secateur_core.errors import InputError
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.home.store import Store
from secateur_core.logs.splits import LABEL, TIME, WEIGHT
from secateur_core.quality.metrics import auc
from secateur_core.settings import load_settings
from tests.loop.conftest import SMALL, WORLD
from tests.loop.shop import secateur
from tests.loop.test_plan import GAP, HEALTHY, STALE
from tests.support.servers import wait_for


class Site:
    """The trained home, some days on."""

    def __init__(self, home, monkeypatch):
        self.clock = Clock(Registry(Store(home)).manifest("v2").created + 3 * DAY)
        self.registry, self.monkeypatch = Registry(Store(home), clock=self.clock), monkeypatch
        self.log = RolloutLog(self.registry)
        self.settings = load_settings(**SMALL, loop={"schedule": "0 0 29 2 *", "half_life": "1d"})

    def add_rows(self, count, **world):
        rows = as_rows(
            Simulator(dataclasses.replace(WORLD, **world), self.clock).log(count + 1, over=DAY)[1:]
        )
        ingest(self.registry, rows.frame)
        return rows.frame.collect()

    def run(self, reading, **options):
        self.monkeypatch.setattr("secateur.upkeep.reprune.read_drift", lambda *_: reading)
        return reprune(self.registry, self.settings, **options)


@pytest.fixture
def site(trained_home, tmp_path, monkeypatch):
    return Site(shutil.copytree(trained_home, tmp_path / "home"), monkeypatch)


def test_an_unknown_reading_retrains_and_ships_nothing_bolder_and_a_killed_run_is_repeated(site):
    site.add_rows(15_000, shift_at=0.0, items=100)
    variables = {f"SECATEUR_{name.upper()}": json.dumps(section) for name, section in SMALL.items()}
    command = [sys.executable, "-m", "secateur", "reprune", "--home", site.registry.store.home]
    with subprocess.Popen(command, env=os.environ | variables) as killed:
        wait_for(lambda: site.registry.store.get(site.registry.key("v3", "claim")) is not None, 200)
        killed.kill()
    assert site.log.latest().revision == 1
    assert look(site.log, site.settings.loop).last_run_failed

    run = site.run(Reading(unknown="no answer"))
    old, new = site.registry.manifest("v2"), site.registry.manifest(run.version)
    assert (run.unknown, run.outcome, site.log.latest().ramp.candidate) == (True, "done", new.version)
    assert new.parent != old.parent
    assert new.rate <= old.rate
    items = next(
        field
        for field in site.registry.schema(site.registry.manifest(new.parent)).fields
        if field.column == "item"
    )
    assert "99" in items.vocabulary
    view = dataclasses.replace(look(site.log, site.settings.loop), next_run=0.0)
    assert b'secateur_reprune_reading_unknown{model="default"} 1.0' in exposition([view], {})


def test_a_gap_moves_to_the_safer_sibling_and_searches_below_the_failed_rate(site):
    site.add_rows(10_000)
    failed = site.registry.manifest("v2")
    run = site.run(GAP)
    moved = site.log.revision(2)
    sibling = site.registry.manifest(moved.incumbent)
    assert (moved.action, moved.by, sibling.parent, sibling.gate.passed) == ("promote", "job", "v1", True)
    searched = site.registry.manifests()[-1]
    assert (searched.parent, run.refresh) == ("v1", False)
    assert max(sibling.rate, searched.rate) < failed.rate


def test_an_operators_split_is_left_alone_and_no_field_that_the_incumbent_reads_is_dropped(site):
    site.add_rows(12_000, shift_at=0.0)
    site.log.change(lambda current: split(current, {"v1": 100}, ""))
    site.log.change(lambda current: split(current, {"v1": 60, "v2": 40}, ""))
    run = site.run(HEALTHY)
    assert site.log.latest().ramp is None
    assert "an operator's experiment is running" in run.result
    candidate = site.registry.manifest(run.version)
    assert candidate.rate > 0
    assert (candidate.parent, default_parent(site.registry).version) == ("v3", "v1")
    site.log.change(lambda current: split(current, {run.version: 100}, ""))
    assert default_parent(site.registry).version == "v3"
    assert "browser" in [field.column for field in site.registry.schema(candidate).fields]


@pytest.mark.parametrize("refreshed", [False, True])
def test_the_gain_that_the_job_claims_is_the_one_that_later_traffic_shows(site, refreshed):
    """Each day has a shock of its own, and the items are new to the old parent, but not to its refresh."""
    simulator = Simulator(dataclasses.replace(WORLD, day_shock=0.5, items=160), site.clock)
    site.settings = load_settings(
        **SMALL | {"compress": {"budget": 0.01, "rate": 0.0}}, loop={"half_life": "20d"}
    )
    for _ in range(10):
        site.clock.now += DAY
        ingest(site.registry, as_rows(simulator.log(3_000, over=DAY)).frame)
    if refreshed:
        refresh_now(site.registry, site.settings.loop)
    claim = re.search(r"a new parent (gains|loses) ([\d.]+)%", site.run(HEALTHY).result)
    claimed = float(claim[2]) / 100 * (1 if claim[1] == "gains" else -1)
    if refreshed:
        assert claimed < 0.01
    else:
        site.clock.now += DAY
        later = as_rows(simulator.log(30_000, over=DAY)).frame.collect()
        old, new = (
            auc(later[LABEL].to_numpy(), Scorer.from_registry(site.registry, each).score_frame(later))
            for each in ("v1", "v3")
        )
        assert 0.03 < claimed == pytest.approx(new / old - 1, abs=0.025)


def test_after_an_abrupt_change_a_parent_with_a_short_memory_wins(site):
    loop = {"schedule": "0 0 29 2 *", "half_life": "90d", "period": "6h"}
    site.settings = load_settings(**SMALL | {"compress": {"budget": 0.01, "rate": 0.0}}, loop=loop)
    site.add_rows(10_000, shift_at=0.0, shift=1.0)
    run = site.run(STALE)
    assert [each.version for each in site.registry.manifests() if each.parent is None] == ["v1", run.parent]
    assert site.registry.splits(site.registry.manifest(run.parent)).train.collect()[WEIGHT].min() < 0.05


def test_a_worse_parent_is_refused(site):
    site.add_rows(6_000)
    train = CandidateMaker._trained

    def badly(self, splits, folder):
        return train(self, dataclasses.replace(splits, train=splits.train.head(1_000)), folder)

    site.monkeypatch.setattr(CandidateMaker, "_trained", badly)
    run = site.run(HEALTHY)
    assert "which therefore stays" in run.result
    assert site.registry.manifests()[-1].parent == site.registry.newest_parent().version == "v1"


def test_a_parent_from_elsewhere_is_compressed_and_a_failure_is_recorded(site):
    rows = as_rows(Simulator(WORLD, site.clock).log(8_000, over=DAY))
    parent = train_parent(site.registry, rows.split(0.01, DAY, 0), site.settings)
    with site.monkeypatch.context() as patch:
        patch.setattr(jobs, "compress", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            site.run(HEALTHY, parent=parent.version)
    assert recent_runs(site.registry)[0].outcome == "failed"
    run = site.run(HEALTHY, parent=parent.version)
    assert (run.parent, site.log.latest().ramp.candidate) == (parent.version, run.version)


def test_too_few_new_rows_change_nothing(site):
    site.settings = load_settings(**SMALL, loop={"schedule": "0 0 29 2 *", "min_fresh_rows": 4_000})
    site.add_rows(500)
    assert site.run(HEALTHY).outcome == "skipped"
    assert site.run(HEALTHY, if_due=True) is None
    with pytest.raises(InputError, match="compressed already"):
        site.run(HEALTHY, parent="v2")
    assert len(site.registry.manifests()) == 2


def test_held_out_rows_are_the_newest_and_never_trained_on(site, tmp_path):
    site.add_rows(10_000)
    bad = site.clock.now - DAY / 2, site.clock.now - DAY / 4
    add_exclusion(site.registry, Exclusion(*bad))
    rows = gather(site.registry, site.registry.manifest("v1"), site.settings.loop, tmp_path)
    splits = rows.split(0.001, DAY, seed=0, unseen_after=site.clock.now - 2 * DAY)
    train, valid, test = (frame.collect() for frame in (splits.train, splits.valid, splits.test))
    everything = pl.concat([train, valid, test])
    assert everything[TIME].n_unique() > 0.99 * everything.height
    assert everything.height == pytest.approx(27_500, abs=200)
    assert not everything[TIME].is_between(*bad).any()
    assert test.height == pytest.approx(750, rel=0.1)
    assert train[TIME].max() < min(valid[TIME].min(), test[TIME].min())
    assert test[TIME].min() > site.registry.manifest("v2").trained_on.until
    assert test.join(train, on=[TIME, "user", "item"]).is_empty()
    assert (train[WEIGHT].min(), train[WEIGHT].max()) == pytest.approx(
        (2 ** (-(train[TIME].max() - train[TIME].min()) / DAY), 1), rel=0.02
    )


@pytest.mark.parametrize(
    ("budget", "unseen_after", "share"), [(0.005, 0, 0.06), (0.001, 0, 0.15), (0.001, 0.9, 0.03)]
)
def test_the_hold_out_is_thin_unless_the_budget_needs_more_and_leaves_most_new_rows_to_train_on(
    budget, unseen_after, share
):
    rows = as_rows(Simulator(dataclasses.replace(WORLD, click_rate=0.5), lambda: DAY).log(100_000, over=DAY))
    splits = rows.split(budget, 2 * DAY, seed=0, unseen_after=unseen_after * DAY)
    valid, test = splits.valid.collect(), splits.test.collect()
    assert test.height + valid.height == pytest.approx(share * 100_000, rel=0.07)
    assert test.height / (test.height + valid.height) == pytest.approx(2 / 3, abs=0.03)
    assert 1 - test[TIME].min() / DAY == pytest.approx(share, rel=0.07)


def test_rows_of_one_moment_are_split_too():
    splits = as_rows(Simulator(WORLD, lambda: DAY).log(10_000, over=0)).split(0.001, DAY, seed=0)
    sizes = [frame.collect().height for frame in (splits.train, splits.valid, splits.test)]
    assert sizes == pytest.approx([8_500, 500, 1_000], rel=0.15)


def test_past_the_cap_the_newest_rows_stay_and_the_first_log_is_sampled_only_once(site, tmp_path):
    site.add_rows(10_000)
    capped = site.settings.loop.model_copy(update={"max_training_rows": 12_000})
    first = gather(site.registry, site.registry.manifest("v1"), capped, tmp_path)
    parent = train_parent(site.registry, first.split(0.01, DAY, seed=0), site.settings)
    (again := tmp_path / "again").mkdir()
    for rows in (first, gather(site.registry, parent, capped, again)):
        frame = rows.frame.collect()
        newest = frame.filter(pl.col(TIME) > site.clock.now - DAY)
        assert frame.height == pytest.approx(12_000, rel=0.03)
        assert newest.height > 8_000
        assert (newest[WEIGHT].sum(), frame[WEIGHT].sum()) == pytest.approx((10_000, 30_000), rel=0.04)


def test_a_long_silence_does_not_age_the_first_log_away(site, tmp_path):
    site.clock.now += 3_000 * DAY
    site.add_rows(100)
    rows = gather(site.registry, site.registry.manifest("v1"), site.settings.loop, tmp_path)
    weights = rows.split(0.01, 30 * DAY, seed=0, unseen_after=site.clock.now - DAY).train.collect()[WEIGHT]
    assert len(weights) > 17_000
    assert weights.min() == pytest.approx(0.5, rel=0.1)


def test_ingest_adds_a_file_once_and_a_bad_one_not_at_all(site, tmp_path):
    home, log = site.registry.store.home, Simulator(WORLD).log(300)
    log.write_csv(good := tmp_path / "good.csv")
    log.drop("price").write_csv(bad := tmp_path / "bad.csv")
    with pytest.raises(InputError, match="price"):
        secateur("ingest", good, bad, home=home)
    log.with_columns(pl.col("timestamp") + 9 * DAY).write_csv(bad)
    with pytest.raises(InputError, match="in the future"):
        secateur("ingest", good, bad, home=home)
    assert secateur("ingest", good, home=home) == {"rows": 300, "already_there": 0}
    assert secateur("ingest", good, home=home) == {"rows": 0, "already_there": 300}


@pytest.mark.parametrize(
    "words", ["--from 2026-01-02", "--from 2026-01-02 --to 2026-01-01", "--from 2026 --to 2027", "--undo"]
)
def test_exclude_refuses_an_unclear_period(site, words):
    with pytest.raises(InputError, match="--from"):
        secateur("exclude", *words.split(), home=site.registry.store.home)
