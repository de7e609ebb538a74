"""The same log in every format, packing and arrangement of folders."""

import bz2
import io
import json
import lzma
import zipfile

import polars as pl
import pytest
import pyzstd

from secateur_core.errors import InputError
from tests.data.logs import HEADER, all_rows, as_text, clean_rows, content, kinds, load, write

ROWS = clean_rows()
TEXT = as_text(ROWS).encode()
FRAME = pl.read_csv(TEXT).with_columns(pl.col("tags").str.split("|"))


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def stored(writer):
    writer(buffer := io.BytesIO())
    return buffer.getvalue()


def sparse_json():
    rows = ({key: value for key, value in row.items() if value is not None} for row in FRAME.to_dicts())
    return "".join(json.dumps(row) + "\r\n\r\n" for row in rows)


FORMS = {
    "log.csv.bz2": lambda: bz2.compress(TEXT),
    "log.CSV.XZ": lambda: lzma.compress(TEXT),
    "log.csv.zst": lambda: pyzstd.compress(TEXT[:999]) + pyzstd.compress(TEXT[999:]),
    "log.zip": lambda: zipped(**{"log.csv": TEXT, "__MACOSX/._log.csv": "x", "README.md": "Clicks"}),
    "days.zip": lambda: zipped(**{"b.csv": as_text(ROWS[300:]), "a.csv": as_text(ROWS[:300])}),
    "log.parquet.zip": lambda: zipped(**{"log.parquet": stored(FRAME.write_parquet)}),
    "log.feather": lambda: stored(FRAME.write_ipc),
    "log.jsonl": FRAME.write_ndjson,
    "part-0000": FRAME.write_ndjson,
    "log.json.gz": FRAME.write_ndjson,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return content(load(write(tmp_path_factory.mktemp("clean") / "log.csv", TEXT)))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name, clean, tmp_path):
    assert content(load(write(tmp_path / name, FORMS[name]()))) == clean


def test_json_may_leave_keys_out_and_keeps_long_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("secateur_core.logs.files.json_lines.BLOCK_BYTES", 900)
    late = json.dumps(FRAME.to_dicts()[-1] | {"order": 2**70 + 1, "page": {"a": 1}}) + "\n"
    splits = load(write(tmp_path / "log.jsonl", "\ufeff" + sparse_json() + late * 2))
    rows, expected = all_rows(splits), all_rows(load(write(tmp_path / "log.csv", TEXT)))
    assert set(rows["order"]) == {"", str(2**70 + 1)} and "page" not in kinds(splits)
    assert rows.select(HEADER[1:]).sort("time").head(600).equals(expected.select(HEADER[1:]).sort("time"))


@pytest.mark.parametrize(
    "folders", ["date={0:%Y-%m-%d}", "year={0.year}/month={0.month}/day={0.day}", "dt={0:%Y%m%d}"]
)
@pytest.mark.parametrize("with_time", [False, True])
def test_hive_folders_are_columns(folders, with_time, tmp_path):
    days = FRAME.with_columns(day=pl.from_epoch("time").dt.date(), site=pl.col("item") % 2)
    for (day, site), rows in days.partition_by("day", "site", as_dict=True).items():
        folder = (
            tmp_path
            / "log"
            / folders.format(day)
            / f"site={'a%20b' if site else '__HIVE_DEFAULT_PARTITION__'}"
        )
        folder.mkdir(parents=True)
        rows.drop("day", "site", *["time"] * (not with_time)).write_parquet(folder / "part-0.parquet")
    splits = load(tmp_path / "log")
    times = [name for name, kind in kinds(splits).items() if kind == "time"]
    assert times == [splits.roles.time] and (times == ["time"]) == with_time
    assert set(all_rows(splits)["site"]) == {"a b", ""}
    assert all_rows(splits)["__time__"].min() == FRAME["time"].min()


def test_a_folder_is_read_in_all_its_forms_and_what_is_skipped_is_named(clean, tmp_path, capsys):
    (folder := tmp_path / "log").mkdir()
    write(folder / "1.csv", as_text(ROWS[:200]))
    write(folder / "2.csv.bz2", bz2.compress(as_text(ROWS[200:400]).encode()))
    write(folder / "3.jsonl.gz", FRAME[400:].write_ndjson())
    for name in ("4.xlsx", "notes.txt", "_SUCCESS"):
        write(folder / name, "x")
    assert content(load(folder)) == clean
    said = capsys.readouterr().err
    assert "4.xlsx" in said and "notes.txt" in said and "_SUCCESS" not in said


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"log.xlsx": zipped(sheet="x")}, "is a workbook"),
        ({"log.orc": b"ORC"}, "is an ORC file"),
        ({"log.tar.gz": TEXT}, "has to be unpacked"),
        ({"log.csv.zst": pyzstd.compress(TEXT)[:-30]}, "Cannot read .* ended before"),
        ({"log.csv.zip": zipped(a=TEXT)[:-30]}, "Cannot read"),
        ({"log.json": json.dumps(FRAME.to_dicts())}, "line 1: .* one object on each line"),
        ({"log.jsonl": FRAME.write_ndjson() + '{"click": NaN}'}, "line 601: .* null"),
        ({"log.csv": TEXT, "log.csv.gz": TEXT}, "packed and unpacked"),
        ({"log.csv": TEXT, "_delta_log/0.json": "{}"}, "is a Delta"),
    ],
)
def test_what_cannot_be_read_is_named(files, message, tmp_path):
    for name, data in files.items():
        (tmp_path / "log" / name).parent.mkdir(exist_ok=True)
        write(tmp_path / "log" / name, data)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "log")
