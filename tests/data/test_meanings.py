"""Ordinary columns of an ads log, read as their owners mean them."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from secateur_compress.learning.schemas import fit_schema
from secateur_core.errors import InputError
from secateur_core.features.batch import batch_of_rows
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import IDS
from secateur_core.logs.splits import GROUP, LABEL, POSITION, TIME, WEIGHT
from tests.data.logs import START, all_rows, kinds, load

ROWS = 2_000


def log_with(folder, suffix=".csv", chances=0.3, settings=None, **columns):
    random = np.random.default_rng(1)
    usual = {"click": (random.random(ROWS) < chances).astype(int), "site": random.choice(list("abc"), ROWS)}
    frame, path = pl.DataFrame(usual | columns), folder / f"log{suffix}"
    (frame.write_csv if suffix == ".csv" else frame.write_parquet)(path)
    return load(path, **settings or {})


def histories(seed, first=100, prefix="", longest=6):
    random = np.random.default_rng(seed)
    return [
        [f"{prefix}{each}" for each in random.integers(first, first + 90, n)]
        for n in random.integers(1, longest + 1, ROWS)
    ]


LIST_SPELLINGS = {
    **{f"joined by {separator!r}": separator.join for separator in ("|", "^", " ", ",", ", ", ";", " | ")},
    "json": json.dumps,
    "python": repr,
    "numpy": lambda ids: str(np.array(ids)),
    "postgres": lambda ids: "{" + ",".join(ids) + "}",
    "padded": lambda ids: ",".join(ids + ["0"] * (32 - len(ids))),
    "padded in front": lambda ids: " ".join(["-1"] * (32 - len(ids)) + ids),
}


@pytest.mark.parametrize("spelling", LIST_SPELLINGS)
@pytest.mark.parametrize(
    "ids", [histories(0), histories(1, 1), histories(2, 10**6, "sku", 30)], ids=["100", "1", "sku"]
)
def test_a_list_is_the_same_in_any_spelling_in_a_file_and_in_a_request(spelling, ids, tmp_path):
    cells = list(map(LIST_SPELLINGS[spelling], ids))
    splits = log_with(
        tmp_path, seen=cells, row=np.arange(ROWS) / 7, settings={"columns": {"row": "quantity"}}
    )
    column, rows = splits.columns[1], all_rows(splits).sort("row")
    assert column.kind == "list" and rows["seen"].str.split(column.separator).to_list() == ids
    encoder = Encoder(fit_schema(splits.train, [column]))
    for sent in (cells, ids):
        assert (
            encoder.encode_rows([{"seen": each} for each in sent])[IDS] == encoder.encode_frame(rows)[IDS]
        ).all()


def test_names_places_times_and_numbers_with_commas_and_spaces_are_no_lists(tmp_path):
    random = np.random.default_rng(0)
    amounts = random.lognormal(8, 2.5, ROWS)
    splits = log_with(
        tmp_path,
        city=random.choice(["Leeds", "New York", "Rio de Janeiro", "Paris, Texas", "San Jose"], ROWS),
        who=[f"{a} {b}" for a, b in random.choice(["Ann", "Lee", "Kim", "Roy"], (ROWS, 2))],
        phone=random.choice(["iPhone 12", "iPhone 12 Pro", "Pixel", "Galaxy S21 Ultra"], ROWS),
        spend=[f"{amount:,.2f}" for amount in amounts],
        total=[f"{amount:,.0f}" for amount in amounts],
        when=[f"Jan {day}, 2026 9:30 AM" for day in random.integers(1, 29, ROWS)],
    )
    assert list(kinds(splits).values()) == ["id", "id", "id", "id", "quantity", "quantity", "time"]


@pytest.mark.parametrize(("newest", "kept"), [("last", slice(-64, None)), ("first", slice(64))])
def test_a_long_list_keeps_its_newest_ids_and_the_cut_is_counted(newest, kept, tmp_path):
    ids = np.random.default_rng(0).integers(1, 50, (ROWS, 70)).astype(str).tolist()
    splits = log_with(tmp_path, ".parquet", seen=ids, settings={"list_newest": newest})
    encoder = Encoder(fit_schema(splits.train, splits.columns[1:]))
    whole, short = (encoder.encode_rows([{"seen": each}])[IDS] for each in (ids[0], ids[0][kept]))
    from_frame = encoder.encode_frame(pl.DataFrame({"seen": ["|".join(ids[0])]}))[IDS]
    assert (whole == short).all() and (whole == from_frame).all()
    batch = batch_of_rows(encoder.schema.columns, [{"seen": ids[0]}, {"seen": ids[0][kept]}])
    assert encoder.count_misses(encoder.encode_batch(batch).codes) == {"seen": (0, 0, 1)}


VECTORS = np.random.default_rng(0).normal(size=(ROWS, 6)).round(5).astype(np.float32)


@pytest.mark.parametrize(
    "spell", [None, json.dumps, lambda v: str(np.array(v)), lambda v: "|".join(map(str, v))]
)
def test_a_vector_is_the_same_in_any_spelling(spell, tmp_path):
    cells = [None, *(spell(vector) if spell else vector for vector in VECTORS[1:].tolist())]
    splits = log_with(tmp_path, ".csv" if spell else ".parquet", emb=cells, row=np.arange(ROWS) / 7)
    read = all_rows(splits).sort("row")["emb"].to_numpy()
    assert (splits.columns[1].kind, splits.columns[1].width) == ("vector", 6)
    assert np.isnan(read[0]).all() and read[1:] == pytest.approx(VECTORS[1:], abs=1e-6)


def test_flags_and_small_integers_are_vectors_too_and_a_wrong_length_is_refused(tmp_path):
    splits = log_with(
        tmp_path, ".parquet", hot=(VECTORS > 0).astype(int).tolist(), q=(VECTORS * 40).astype(int).tolist()
    )
    assert kinds(splits) == {"site": "id", "hot": "vector", "q": "vector"}
    with pytest.raises(InputError, match="'emb' needs 6 numbers a row, and got 2"):
        log_with(tmp_path, ".parquet", emb=[*VECTORS[1:].tolist(), [0.5, 1.5]])


@pytest.mark.parametrize("seed", range(5))
def test_the_clicks_tell_counts_from_codes(seed, tmp_path):
    random = np.random.default_rng(seed)

    def kind_of(values, logits):
        column = log_with(tmp_path, chances=expit(logits), x=values).columns[1]
        return column.kind, column.ordered

    tail = (random.lognormal(7, 2, ROWS) * (random.random(ROWS) > 0.02)).astype(int)
    assert kind_of(tail, np.log1p(tail) - 7) == ("quantity", False)
    large = random.integers(10**5, 10**7, ROWS)
    assert kind_of(large, large / 2e6 - 2.5) == ("quantity", False)
    assert kind_of(large % 300 * 7919, random.normal(0, 1.5, 300)[large % 300]) == ("id", False)
    few = random.choice([0, 1, 2, 4, 7], ROWS, p=[0.45, 0.25, 0.15, 0.1, 0.05])
    assert kind_of(few, np.array([0, 1.5, -1.5, 0, 1, 0, 0, -1])[few]) == ("id", False)
    assert kind_of(few, few / 2 - 1) == ("quantity", False)
    years = random.integers(1960, 2020, ROWS)
    assert kind_of(years, (years - 1990) / 15 + 1.5 * (years % 2)) == ("id", True)


@pytest.mark.parametrize("blank", [0, None, "none"])
def test_a_value_that_only_clicked_rows_have_is_refused(blank, tmp_path):
    clicks = (np.random.default_rng(0).random(ROWS) < 0.3).astype(int)
    after = [type(blank or 0)(row) if click and row % 5 == 0 else blank for row, click in enumerate(clicks)]
    with pytest.raises(InputError, match="'after' gives the label 'click' away: only clicked rows"):
        log_with(tmp_path, click=clicks, after=after)
    assert "after" in kinds(
        log_with(tmp_path, click=clicks, after=np.roll(np.array(after, object), 1).tolist())
    )


def test_a_spreadsheets_days_are_times_in_the_log_and_for_a_model_of_another(tmp_path):
    seconds = START + 900 * np.arange(ROWS)
    serial = (seconds / 86_400 + 25_569).round(5)
    assert all_rows(log_with(tmp_path, ts=serial))[TIME].sort().to_list() == seconds.tolist()
    encoder = Encoder(fit_schema((splits := log_with(tmp_path, ts=seconds)).train, splits.columns[1:]))
    ours, theirs = (
        encoder.encode_rows([{"ts": each} for each in cells.tolist()]) for cells in (seconds, serial)
    )
    assert (ours[IDS] == theirs[IDS]).all()
    counted_from_the_start = log_with(tmp_path, t=np.arange(ROWS) * 40, settings={"time": "t"})
    assert all_rows(counted_from_the_start)[TIME].max() == (ROWS - 1) * 40


@pytest.mark.parametrize(("position", "first"), [("position", 1), ("adSlot", 0), ("Display Rank", 1)])
def test_positions_and_requests_are_roles_and_no_features(position, first, tmp_path, capsys):
    pages = np.arange(ROWS) // 5
    ranks = {position: np.arange(ROWS) % 5 + first, "sales_rank": np.arange(ROWS) % 5, "slot_id": pages % 3}
    splits = log_with(tmp_path, srch_id=pages, **ranks)
    assert list(kinds(splits)) == ["site", "sales_rank", "slot_id"]
    assert f"position {position!r}, group 'srch_id'" in capsys.readouterr().err
    for rows in (splits.train, splits.valid, splits.test):
        places = rows.group_by(GROUP).agg(pl.col(POSITION).sort()).collect()[POSITION]
        assert places.unique().to_list() == [[0, 1, 2, 3, 4]]
    assert position in kinds(log_with(tmp_path, **ranks, settings={"columns": {position: "id"}}))


def test_an_id_whose_rows_share_a_moment_is_a_request_whatever_its_name(tmp_path):
    pages = np.arange(ROWS) // 5
    splits = log_with(
        tmp_path, ts=START + 600 * pages, x=[f"k{page}" for page in pages], who=pages % 70 + 500
    )
    assert (splits.roles.group, list(kinds(splits))) == ("x", ["site", "ts", "who"])


def test_each_kept_non_click_stands_for_those_that_were_not(tmp_path):
    splits = log_with(tmp_path, w=np.full(ROWS, 2), settings={"weight": "w", "negative_rate": "10%"})
    assert dict(all_rows(splits).select(LABEL, WEIGHT).unique().rows()) == {0: 20, 1: 2}


@pytest.mark.parametrize(
    ("name", "timed", "is_feature"), [("page", False, False), ("query", True, True), ("user", False, True)]
)
def test_a_named_group_stays_a_feature_if_its_ids_come_back(name, timed, is_feature, tmp_path):
    columns = {name: [f"g{row % 300}" for row in range(ROWS)]} | (
        {"ts": START + 60 * np.arange(ROWS)} if timed else {}
    )
    assert (name in kinds(log_with(tmp_path, **columns, settings={"group": name}))) == is_feature


@pytest.mark.parametrize("city", [" Leeds ", "Zu\u0308rich", "New\u00a0York"])
def test_ids_that_only_look_like_plain_ones_are_pointed_out(city, tmp_path, capsys):
    log_with(tmp_path, city=["Lyon", city] * (ROWS // 2))
    assert f"'city' has ids such as {city!a}" in capsys.readouterr().err


def test_a_space_after_each_separator_is_no_part_of_a_cell_beside_quoted_ones(tmp_path):
    lines = (f'{row % 2}, c{row % 7},"t{row % 3},t{row % 5},t9", u{row % 11}\n' for row in range(ROWS))
    (tmp_path / "log.csv").write_text("click, city, tags, user\n" + "".join(lines))
    assert all_rows(load(tmp_path / "log.csv")).row(0)[::2][:2] == ("c0", "u0")


def test_an_earlier_event_has_an_age_and_another_zones_clock_has_none(tmp_path):
    random, shown = np.random.default_rng(0), START + 900 * np.arange(ROWS)
    times = {
        "listed_at": shown - random.integers(80_000, size=ROWS),
        "local_time": shown + 3600 * random.integers(-5, 0, ROWS),
    }
    splits = log_with(tmp_path, ts=shown, **times)
    assert [column.name for column in splits.columns if column.dates_back] == ["listed_at"]
    assert log_with(tmp_path, signup_date=times["listed_at"]).roles.time is None
