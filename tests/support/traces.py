"""A search of a home, with everything in it decompressed. It knows the libraries' formats and not ours."""

import io
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import polars as pl
import zstandard

_ZSTANDARD = re.compile(re.escape(b"\x28\xb5\x2f\xfd"))


def decoded(data):
    parts = [data]
    if data.startswith(b"PAR1"):
        parts.append(pl.read_parquet(io.BytesIO(data)).write_csv().encode())
    elif data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts += map(archive.read, archive.namelist())
    else:
        with suppress(zlib.error):
            parts.append(zlib.decompress(data))
        for frame in _ZSTANDARD.finditer(data):
            with suppress(zstandard.ZstdError):
                parts.append(zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :]))
    return b"\0".join(parts)


def traces(home, text):
    """The files that hold the text, as a whole word."""
    word = re.compile(rb"%s(?![0-9a-z])" % re.escape(text.encode()))
    files = (path for path in Path(home).rglob("*") if path.is_file())
    return sorted(
        path.relative_to(home).as_posix() for path in files if word.search(decoded(path.read_bytes()))
    )
