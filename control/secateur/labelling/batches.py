"""A record of each recent batch: the ids that it has seen, and all that it takes to go back to its end."""

import io
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import polars as pl

from secateur.labelling.checkpoint import Progress
from secateur.labelling.join import KEY, SEEN, memory_of
from secateur_core.home.registry import Registry

FORMAT = 1
KEPT_BATCHES = 200
"""Two days with the default window, and at high rates more than the journal holds."""
_NOTE = "secateur.batch"


class _Note(msgspec.Struct):
    progress: Progress
    released: list[str]
    """The keys of the segments that it was the last to need."""
    hash_of_nothing: int
    """Ids are kept as hashes, which are of no use once polars computes them differently."""
    format: int = FORMAT


@dataclass(frozen=True)
class _Name:
    key: str
    labelled_until: float
    complete_until: float


def _hash_of_nothing() -> int:
    return int(pl.DataFrame({"request_id": [""]}).select(KEY).item())


class BatchLog:
    def __init__(self, registry: Registry, window: float) -> None:
        self._store, self._folder = registry.store, f"{registry.prefix}/loop/batches"
        self._memory = memory_of(window)
        self._names = [
            _Name(key, *map(float, key.rpartition("/")[2].removesuffix(".parquet").split("-")))
            for key in self._store.sizes(self._folder)
            if key.endswith(".parquet")
        ]

    def __bool__(self) -> bool:
        return bool(self._names)

    def write(self, progress: Progress, seen: pl.DataFrame, released: list[str]) -> None:
        own = Progress(*(getattr(progress, name) for name in Progress.__struct_fields__))
        note, buffer = msgspec.json.encode(_Note(own, released, _hash_of_nothing())).decode(), io.BytesIO()
        seen.write_parquet(buffer, compression="lz4", statistics=False, metadata={_NOTE: note})
        times = own.labelled_until, own.complete_until
        self._names.append(_Name(f"{self._folder}/{times[0]:018.6f}-{times[1]:018.6f}.parquet", *times))
        self._store.put(self._names[-1].key, buffer.getvalue())
        while len(self._names) > KEPT_BATCHES and self._names[0].labelled_until < times[0] - 2 * self._memory:
            self._store.delete(self._names.pop(0).key)

    def drop_after(self, labelled_until: float) -> None:
        while self._names and self._names[-1].labelled_until > labelled_until + 1e-6:
            self._store.delete(self._names.pop().key)

    def _read(self, name: _Name) -> tuple[_Note, pl.DataFrame] | None:
        """None if it is damaged or missing, or has another format."""
        data = self._store.get(name.key) or b""
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, KeyError, ValueError):
            note = msgspec.json.decode(pl.read_parquet_metadata(io.BytesIO(data))[_NOTE], type=_Note)
            if note.format == FORMAT:
                return note, pl.read_parquet(io.BytesIO(data), schema=SEEN)
        return None

    def seen(self, labelled_until: float) -> pl.DataFrame:
        recent = (
            self._read(name) for name in self._names if name.labelled_until > labelled_until - self._memory
        )
        usable = [seen for note, seen in filter(None, recent) if note.hash_of_nothing == _hash_of_nothing()]
        return pl.concat([SEEN.to_frame(), *usable])

    def before(self, time: float) -> tuple[Progress, list[str]] | None:
        """The last state that no record from `time` on has a bearing on, and the segments released since."""
        released: list[str] = []
        if not self._names or self._names[0].complete_until > time:
            return None
        for name in reversed(self._names):
            if (found := self._read(name)) is None:
                break
            if name.complete_until <= time:
                return found[0].progress, released
            released += found[0].released
        return None
