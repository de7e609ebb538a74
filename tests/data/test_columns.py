"""What each column is taken for, which are dropped, and how rows are split."""

import numpy as np
import polars as pl
import pytest

from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import FALLBACK, IDS, Field, Schema
from secateur_core.logs.log import read_log
from secateur_core.logs.splits import LABEL, TIME, UNIT, WEIGHT
from secateur_core.logs.splitting import load_splits
from secateur_core.settings.data import DataSettings
from tests.data.logs import HEADER, START, all_rows, as_text, clean_rows, kinds, load, write

ROWS = 20_000


def table(tmp_path, suffix=".csv", **columns):
    """A log with these columns, beside a label and an ordinary id."""
    count = len(next(iter(columns.values())))
    random = np.random.default_rng(1)
    usual = {"click": (random.random(count) < 0.3).astype(int), "site": random.choice(list("abc"), count)}
    frame, path = pl.DataFrame(usual | columns), tmp_path / f"log{suffix}"
    frame.write_csv(path) if suffix == ".csv" else frame.write_parquet(path)
    return path


def test_whole_numbers_are_ids_unless_they_are_counts(tmp_path):
    random = np.random.default_rng(0)
    popular = np.minimum(random.zipf(1.3, ROWS), 10**6)
    appeal = np.random.default_rng(1).random(10**6 + 1)
    path = table(
        tmp_path,
        click=(random.random(ROWS) < appeal[popular]).astype(int),
        a=popular,
        b=random.integers(5000, 5200, ROWS),
        c=random.integers(1_400_000_000, 2_100_000_000, 300)[random.integers(300, size=ROWS)],
        d=random.zipf(1.5, ROWS) - 1,
        e=random.normal(size=ROWS),
        price=random.integers(100, 9000, ROWS),
        shop_id=random.zipf(1.5, ROWS),
    )
    quantities = {name for name, kind in kinds(load(path)).items() if kind != "id"}
    assert quantities == {"d", "e", "price"}


def test_settings_override_the_decision_which_is_printed(tmp_path, capsys):
    path = write(tmp_path / "log.csv", as_text(clean_rows()))
    splits = load(path, columns={"Visits": "id", "item": "quantity"}, drop=("TAGS",), unit="user")
    assert kinds(splits) == {
        "time": "time",
        "user": "id",
        "item": "quantity",
        "price": "quantity",
        "visits": "id",
    }
    assert all_rows(splits)[UNIT].equals(all_rows(splits)["user"])
    assert "ids: 'user', 'visits'\n  quantities: 'item', 'price'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ids",
    [
        ["18446744073709551616", "18446744073709551617", "340282366920938463463374607431768211457"],
        ["007", "7", "07", "0"],
        ["1e5", "100000", "1E5", "12e345"],
        ["NA", "null", "nan", "None", "US", ""],
        ["NA", "1", "2", "3"],
    ],
)
def test_an_odd_id_means_the_same_in_the_file_and_in_a_request(ids, tmp_path):
    splits = load(table(tmp_path, thing=ids * 100))
    assert kinds(splits)["thing"] == "id"
    rows = all_rows(splits)
    assert set(rows["thing"]) == set(ids)
    encoder = Encoder(Schema(splits.columns, (Field("thing", "id", tuple(ids)),)))
    from_file = encoder.encode_frame(rows)[IDS]
    from_requests = encoder.encode_rows([{"site": "a", "thing": thing} for thing in rows["thing"]])[IDS]
    assert (from_file == from_requests).all()
    assert FALLBACK not in from_file


def test_digits_that_turn_to_text_once_after_100_000_rows_are_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("secateur_core.logs.sample.SAMPLE_ROWS", 2000)
    counts = [str(count) for count in np.random.default_rng(0).zipf(1.5, 110_000)]
    splits = load(table(tmp_path, thing=[*counts, "x9"], flag=["0"] * 110_000 + ["1"]))
    assert kinds(splits) == {"site": "id", "thing": "id", "flag": "id"}
    assert "x9" in all_rows(splits)["thing"]


def test_constant_and_unique_columns_are_dropped_with_a_notice(tmp_path, capsys):
    unique = np.arange(500)
    path = table(tmp_path, shop=["x"] * 500, row=unique, key=[f"r{n}" for n in unique], share=unique / 501)
    assert list(kinds(load(path))) == ["site", "share"]
    notices = capsys.readouterr().err
    assert "dropped 'shop': it is constant" in notices
    assert "dropped 'row': it is different in every row" in notices
    assert "dropped 'key'" in notices


def test_names_that_look_like_patterns_or_markup_stay_names(tmp_path, capsys):
    names = ["a*", "^a.*", "[bold]x", "<b>'y\"", "=SUM(A1)"]
    random = np.random.default_rng(0)
    splits = load(table(tmp_path, ".parquet", **{name: random.integers(5, 9, 400) for name in names}))
    assert list(kinds(splits)) == ["site", *names]
    assert all_rows(splits).columns[1:6] == names
    assert "[bold]x" in capsys.readouterr().err


def test_the_event_time_is_told_from_a_sign_up_time(tmp_path):
    random = np.random.default_rng(0)
    shown = START + random.integers(10**6, size=1000)
    splits = load(table(tmp_path, joined_at=shown - random.integers(10**7, size=1000), shown_at=shown))
    assert splits.roles.time == "shown_at"
    train, valid, test = (frame.collect()[TIME] for frame in (splits.train, splits.valid, splits.test))
    assert (len(train), len(valid), len(test)) == (800, 100, 100)
    assert train.max() <= valid.min() and valid.max() <= test.min()


@pytest.mark.parametrize("days", [None, 2])
def test_a_rare_click_in_a_log_sorted_by_label_reaches_every_split(days, tmp_path):
    times = {"day": np.random.default_rng(0).choice(["2026-01-01", "2026-01-02"], 50_000)} if days else {}
    splits = load(table(tmp_path, click=[0] * 49_900 + [1] * 100, row=np.arange(50_000), **times))
    clicks = [frame.collect()[LABEL].sum() for frame in (splits.train, splits.valid, splits.test)]
    assert sum(clicks) == 100
    assert min(clicks) >= 4


def test_a_random_split_follows_the_seed_and_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr("secateur_core.logs.splitting.MOST_HELD_OUT", 150)
    monkeypatch.setattr("secateur_core.logs.files.table.BATCH_ROWS", 700)
    path = table(tmp_path, ".parquet", x=np.arange(3000) + 0.5)
    first, again, other = (
        load_splits(path, DataSettings(label="click"), tmp_path / "w", seed=s) for s in (1, 1, 2)
    )
    assert first.test.collect().equals(again.test.collect())
    assert not first.test.collect().equals(other.test.collect())
    assert [frame.collect().height for frame in (first.train, first.valid, first.test)] == [2700, 150, 150]
    assert all_rows(first)["x"].n_unique() == 3000


def test_given_splits_are_used_whole_and_weights_are_no_feature(tmp_path):
    rows = [[*row, str(1 + index % 3)] for index, row in enumerate(clean_rows(900))]
    train, test = (
        write(tmp_path / n, as_text(r, [*HEADER, "w"]))
        for n, r in [("a.csv", rows[:600]), ("b.csv", rows[600:])]
    )
    splits = load_splits(train, DataSettings(label="click", weight="w"), tmp_path / "work", test=test)
    assert [frame.collect().height for frame in (splits.train, splits.valid, splits.test)] == [540, 60, 300]
    assert "w" not in kinds(splits)
    assert splits.test.collect()[WEIGHT].to_list() == [1, 2, 3] * 100


def test_a_whole_log_keeps_its_order_and_takes_given_columns(tmp_path):
    rows = clean_rows()
    columns = load(write(tmp_path / "first.csv", as_text(rows))).columns[1:3]
    few = write(tmp_path / "few.csv", as_text(rows[4::-1], [name.upper() for name in HEADER]))
    log = read_log(few, DataSettings(label="click", time="time"), tmp_path / "work", columns=columns)
    assert log.rows.collect().select("user", "item", TIME).rows() == [
        (r[2], r[3], int(r[1])) for r in rows[4::-1]
    ]
