import hashlib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secateur_core.errors import InputError
from secateur_core.features.schema import Column
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import BUCKETS, RolloutLog, bucket, split
from secateur_core.home.store import Store
from secateur_core.settings import load_settings
from tests.loop.shop import secateur
from tests.support.models import SHOP, register_ranker, register_tensor_model


@pytest.fixture
def home(tmp_path):
    registry = Registry(Store(tmp_path))
    for seed in range(3):
        register_ranker(registry, seed=seed)
    RolloutLog(registry).adopt_first("v1")
    return tmp_path


def test_a_bucket_is_what_an_analyst_computes():
    assert bucket("s", "u17") == int(hashlib.sha256(b"s:u17").hexdigest()[:8], 16) % 10_000


cuts = st.lists(st.integers(1, BUCKETS - 1), min_size=3, max_size=3, unique=True).map(sorted)


@given(st.lists(cuts, min_size=2, max_size=3))
def test_an_arm_that_does_not_shrink_keeps_all_its_units(changes):
    before = None
    for edges in changes:
        sizes = dict(zip(("v1", "v2", "v3", "v4"), np.diff([0, *edges, BUCKETS]).tolist(), strict=True))
        after = split(before, {version: size / 100 for version, size in sizes.items()}, "")
        owners = after.bucket_versions()
        assert {version: owners.count(version) for version in sizes} == sizes
        if before:
            assert after.salt == before.salt
            moved_out = {old for old, new in zip(before.bucket_versions(), owners, strict=True) if old != new}
            assert all(after.shares[version] < before.shares[version] for version in moved_out)
        before = after


def test_each_experiment_has_a_new_salt(home):
    salts = [
        secateur("rollout", "split", *shares.split(), home=home)["salt"]
        for shares in ("v1=90 v2=10", "v1=50% V2=50%", "v1=50 v3=50")
    ]
    assert salts[0] == salts[1] != salts[2]


def test_rollback_ends_a_trial_and_then_walks_back_through_incumbents(home):
    secateur("rollout", "promote", "v2", home=home)
    secateur("rollout", "split", "v2=50", "v3=50", home=home)
    assert secateur("rollout", "rollback", home=home)["shares"] == {"v2": 1}
    back = secateur("rollout", "rollback", home=home)
    assert (back["shares"], back["sent_back"]) == ({"v1": 1}, ["v3", "v2"])
    with pytest.raises(InputError, match="nothing to roll back"):
        secateur("rollout", "rollback", home=home)
    decisions = secateur("status", home=home)["decisions"]
    assert [each["action"] for each in decisions] == ["rollback", "rollback", "split", "promote", "adopt"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("split v1=90 v2=20", "add up to 110"),
        ("split v1=110 v2=-10", "from 0.01 to 100"),
        ("split v1=nan v2=10", "from 0.01 to 100"),
        ("split v1=50 V1=50", "twice"),
        ("split v1 v2", "such as v2=10"),
        ("split v1=50 v9=50", "no version 'v9'"),
        ("start v1", "incumbent already"),
        ("shadow v2 --stop", "not a shadow"),
        ("approve", "No ramp"),
        ("resume", "not paused"),
    ],
)
def test_a_bad_command_changes_nothing(home, words, message):
    with pytest.raises(InputError, match=message):
        secateur("rollout", *words.split(), home=home)
    assert secateur("status", home=home)["rollout"]["revision"] == 1


def test_versions_that_need_other_requests_are_not_served_together(home):
    registry = Registry(Store(home))
    register_ranker(registry, msgspec.structs.replace(SHOP, columns=(*SHOP.columns, Column("city", "id"))))
    register_tensor_model(registry, np.eye(3))
    for words in ("split v1=50 v4=50", "split v4=100", "start v4", "shadow v4", "promote v4"):
        with pytest.raises(InputError, match="only v4 needs 'city'"):
            secateur("rollout", *words.split(), home=home)
    with pytest.raises(InputError, match="the other tensors"):
        secateur("rollout", "split", "v1=50", "v5=50", home=home)
    assert secateur("rollout", "promote", "v4", "--force", home=home)["incumbent"] == "v4"


def test_racing_writers_each_get_a_revision_of_their_own(home):
    def write(number):
        log = RolloutLog(Registry(Store(home)))
        return log.change(lambda current: split(current, {"v1": 100 - number, "v2": number}, "")).revision

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(write, range(1, 7))) == list(range(2, 8))


def test_status_of_an_empty_home_creates_nothing(tmp_path):
    assert secateur("status", home=tmp_path / "none")["rollout"] is None
    assert not (tmp_path / "none").exists()


def test_loop_settings():
    assert load_settings(loop={"deadline": "2d", "tick": "90s"}).loop.deadline == 172_800
    for bad in (
        {"schedule": "monthly"},
        {"stages": [0.25, 0.05]},
        {"period": "a day"},
        {"prometheus": "host"},
    ):
        with pytest.raises(InputError, match=next(iter(bad))):
            load_settings(loop=bad)
