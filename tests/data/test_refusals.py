"""A log that cannot be used is refused, with the cause."""

import gzip

import pytest

from secateur_core.errors import InputError
from tests.data.logs import HEADER, as_text, clean_rows, kinds, load, respell, write, written_as

ROWS = clean_rows()
CLEAN = as_text(ROWS)


def with_cell(name, cell, row=400):
    return as_text([*ROWS[:row], *respell([ROWS[row]], name, lambda _: cell), *ROWS[row + 1 :]])


def with_column(make):
    return as_text([[*row, make(index, row[0] == "1")] for index, row in enumerate(ROWS)], [*HEADER, "extra"])


REFUSALS = {
    "is empty": "",
    "has no rows": as_text([]),
    "too few rows: 20": as_text(ROWS[:20]),
    "no column 'click'. Its columns: 'tap', 'time'": as_text(ROWS, ["tap", *HEADER[1:]]),
    "no column 'click'. Its columns: 'column_1'": as_text(ROWS, None),
    "more than one column called 'user'": as_text(ROWS, [*HEADER[:-1], "user"]),
    "'click' is not binary: it holds '2'": with_cell("click", "2"),
    "'click' is not binary: it holds both -1 and 0": with_cell("click", "-1"),
    "'click' is empty in some rows": with_cell("click", ""),
    "one class only": as_text(respell(ROWS, "click", lambda _: "0")),
    "The valid split has 60 rows, 0 of them clicked.*data.split": as_text(
        ROWS[:300] + respell(ROWS[300:], "click", lambda _: "0")
    ),
    "'price' needs a number, and got 'free'": with_cell("price", "free"),
    "'time' needs a time, and got '2026-02-31": as_text(
        respell(ROWS, "time", written_as("%Y-%m-%d %H:%M:%S"))
    ).replace("2026-01-20", "2026-02-31", 1),
    "line 402: 8 cells, but the table has 7": with_cell("user", "a,b"),
    "line 402: a quoted cell is malformed": with_cell("user", '"open'),
    "%d/%m/%Y %H:%M or %m/%d/%Y %H:%M.*data.time_format": as_text(
        respell(ROWS[:250], "time", written_as("%d/%m/%Y %H:%M"))
    ),
    "'price'.*decimal mark or separate thousands": as_text(
        respell(ROWS, "price", lambda cell: f"{int(float(cell)) % 9 + 1},234"), separator=";"
    ),
    "A column cannot be called '[*]'": as_text(ROWS, [*HEADER[:-1], "*"]),
    "CR alone": as_text(ROWS, newline="\r"),
    "'price' seems to hold quantities, but '[$]": as_text(respell(ROWS, "price", lambda cell: "$" + cell)),
    "not UTF-8": CLEAN.replace("u1,", "é,").encode("cp1252"),
    "No column is left": as_text([[row[0], "x"] for row in ROWS], ["click", "shop"]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_log_is_refused(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "log.csv", REFUSALS[message]))


@pytest.mark.parametrize(
    "leak",
    [
        lambda row, click: "bought" if click else "left",
        lambda row, click: f"{row / 7 + 0.1}" if click else "0.0",
        lambda row, click: f"order-{row}" if click else "",
        lambda row, click: str(1_767_225_600 + row * 3600) if click else "",
        lambda row, click: str(row % 3 + 8 if click else row % 7 + 1),
    ],
    ids=["word", "dwell time", "order id", "click time", "rating"],
)
def test_a_column_that_gives_the_label_away_is_refused_unless_it_is_settled(leak, tmp_path):
    path = write(tmp_path / "log.csv", with_column(leak))
    with pytest.raises(InputError, match="'extra' gives the label 'click' away"):
        load(path)
    assert "extra" not in kinds(load(path, drop=("extra",)))
    assert "extra" in kinds(load(path, columns={"extra": "id"}))


@pytest.mark.parametrize(
    ("name", "data"),
    [("log.csv.gz", gzip.compress(CLEAN.encode())[:-200]), ("log.parquet", b"PAR1 cut short")],
)
def test_a_damaged_file_is_named(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        load(tmp_path / name)


@pytest.mark.parametrize(("name", "message"), [("none.csv", "does not exist"), ("*.csv", "matches no file")])
def test_a_missing_file_is_named(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_a_negative_weight_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"weight 'extra'.*'-1'"):
        load(
            write(tmp_path / "log.csv", with_column(lambda row, click: "-1" if row == 9 else "2")),
            weight="extra",
        )
