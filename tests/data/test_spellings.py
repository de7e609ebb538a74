"""However a log was saved, it gives the rows of the clean file."""

from datetime import timedelta, timezone

import polars as pl
import pytest

from secateur_core.logs.log import read_batches
from secateur_core.logs.splits import LABEL, TIME
from secateur_core.logs.splitting import load_splits
from secateur_core.settings.data import DataSettings
from tests.data.logs import (
    HEADER,
    START,
    all_rows,
    as_text,
    clean_rows,
    content,
    kinds,
    load,
    respell,
    write,
    written_as,
)

ROWS = clean_rows()
CLEAN = as_text(ROWS)
COMMAS = respell(ROWS, "price", lambda cell: cell.replace(".", ","))


def labelled(no, yes):
    return as_text(respell(ROWS, "click", lambda cell: yes if cell == "1" else no))


def timed(spell):
    return as_text(respell(ROWS, "time", spell))


def grouped(cell):
    return f"{float(cell):,.2f}"


SPELLINGS = {
    "tabs": as_text(ROWS, separator="\t"),
    "semicolons with decimal commas": as_text(COMMAS, separator=";"),
    "dots between thousands": as_text(
        respell(ROWS, "price", lambda cell: grouped(cell).translate(str.maketrans(",.", ".,"))), separator=";"
    ),
    "commas between thousands": as_text(respell(ROWS, "price", lambda cell: f'"{grouped(cell)}"')),
    "a byte-order mark": "\ufeff" + CLEAN,
    "CRLF": as_text(ROWS, newline="\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n", 30) + "\n  \n",
    "rows of separators": CLEAN.replace("\n", "\n,,,,,,\n", 3),
    "no last newline": CLEAN.rstrip("\n"),
    "a title": "Clicks, January\n\n" + CLEAN,
    "a padded title": "Clicks,,,,,,\nExported,today,,,,,\n,,,,,,\n" + CLEAN,
    "spaces in names": as_text(ROWS, [f" {name} " for name in HEADER]),
    "capitals in names": as_text(ROWS, [name.upper() for name in HEADER]),
    "a space after each comma": as_text(ROWS, separator=", "),
    "every cell quoted": as_text([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]], None),
    "a separator ends each line": as_text(ROWS, newline=",\n"),
    "the row numbers of pandas": as_text([[str(n), *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "NA for a missing price": as_text([[*row[:4], row[4] or "NA", *row[5:]] for row in ROWS]),
    "ids written as floats": as_text(respell(ROWS, "item", lambda cell: cell + ".0")),
    "labels -1/1": labelled("-1", "1"),
    "labels -1/+1": labelled("-1", "+1"),
    "labels 0.0/1.0": labelled("0.0", "1.0"),
    "labels false/true": labelled("false", "true"),
    "labels FALSE/TRUE": labelled("FALSE", "TRUE"),
    "labels No/Yes": labelled("No", "Yes"),
    "milliseconds": timed(lambda cell: cell + "000"),
    "nanoseconds": timed(lambda cell: cell + "000000000"),
    "ISO without a zone": timed(written_as("%Y-%m-%d %H:%M:%S")),
    "ISO in minutes": timed(written_as("%Y-%m-%dT%H:%M")),
    "ISO with Z": timed(written_as("%Y-%m-%dT%H:%M:%S.000Z")),
    "ISO with an offset": timed(written_as("%Y-%m-%dT%H:%M:%S+05:30", timezone(timedelta(hours=5.5)))),
    "ISO with UTC": timed(written_as("%Y-%m-%d %H:%M:%S UTC")),
    "YYMMDDHH": timed(written_as("%y%m%d%H")),
    "YYYYMMDDHH": timed(written_as("%Y%m%d%H")),
    "day first": timed(written_as("%d/%m/%Y %H:%M")),
    "month first": timed(written_as("%m/%d/%Y %I:%M %p")),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("clean") / "log.csv", CLEAN))


def test_the_clean_file_is_read_as_written(clean):
    assert list(kinds(clean).values()) == ["time", "id", "id", "quantity", "quantity", "list"]
    assert all_rows(clean).select(LABEL, TIME, "user", "item", "price", "visits", "tags").rows() == [
        (int(click), float(time), user, item, float(price) if price else None, float(visits), tags)
        for click, time, user, item, price, visits, tags in ROWS
    ]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_gives_the_clean_rows(spelling, clean, tmp_path):
    path = write(tmp_path / "log.csv", SPELLINGS[spelling])
    splits = load(path)
    assert content(splits) == content(clean)
    unlabelled = pl.concat(read_batches(path, splits.columns))
    assert unlabelled.rows() == all_rows(clean).select(*kinds(clean)).rows()


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("start", ["", "\ufeff", "My clicks\n"])
def test_without_a_header_columns_are_numbered(separator, start, clean, tmp_path):
    text = start + as_text(COMMAS if separator == ";" else ROWS, None, separator)
    splits = load(write(tmp_path / "log.txt.gz", text), label="column_1")
    assert list(kinds(splits)) == [f"column_{number}" for number in range(2, 8)]
    assert content(splits) == content(clean)


def test_parquet_with_its_own_types(clean, tmp_path):
    frame = pl.read_csv(CLEAN.encode()).with_columns(
        pl.col("click").cast(pl.Boolean),
        pl.from_epoch("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        pl.col("user").cast(pl.Categorical),
        pl.col("item").cast(pl.Float64),
        pl.col("price").cast(pl.Decimal(10, 2)),
        pl.col("tags").str.split("|"),
    )
    frame.write_parquet(tmp_path / "log.parquet")
    assert content(load(tmp_path / "log.parquet")) == content(clean)


@pytest.mark.parametrize("data", ["[log]", "[[]log]/**/part-*"])
def test_a_folder_or_glob_of_unlike_files(data, clean, tmp_path):
    folder = tmp_path / "[log]"
    (folder / "z").mkdir(parents=True)
    write(folder / "part-1.csv.gz", as_text(ROWS[:200]))
    write(
        folder / "part-2.tsv",
        as_text([row[::-1] for row in ROWS[200:400]], [n.title() for n in HEADER[::-1]], "\t"),
    )
    pl.read_csv(as_text(ROWS[400:]).encode()).write_parquet(folder / "z" / "part-3.parquet")
    write(folder / "_SUCCESS", "")
    write(folder / "LICENSE.txt", "Some terms.")
    assert content(load_splits(tmp_path / data, DataSettings(label="click"), tmp_path / "work")) == content(
        clean
    )


def test_quoted_separators_and_newlines_survive_the_end_of_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr("secateur_core.logs.files.text.BLOCK_BYTES", 97)
    rows = respell(ROWS[:300], "user", lambda cell: f'"{cell},\n""x""\n"')
    users = all_rows(load(write(tmp_path / "log.csv", as_text(rows))))["user"]
    assert users.to_list() == [f'{row[2]},\n"x"\n' for row in ROWS[:300]]


def test_a_quote_mark_in_a_file_that_never_quotes_is_text(tmp_path):
    text = as_text(respell(ROWS, "user", lambda cell: cell + '"'), separator="\t")
    assert all_rows(load(write(tmp_path / "log.tsv", text)))["user"][0] == ROWS[0][2] + '"'


def test_a_time_format_settles_day_and_month(tmp_path):
    text = as_text(respell(ROWS[:250], "time", written_as("%m/%d/%Y %H:%M")))
    splits = load(write(tmp_path / "log.csv", text), time_format="%m/%d/%Y %H:%M")
    assert all_rows(splits)[TIME].to_list() == [START + 3600 * hour for hour in range(250)]
