"""A past log as requests and feedback."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import polars as pl

from secateur.simulation.client import Client
from secateur_core.console import progress
from secateur_core.errors import InputError, SecateurError
from secateur_core.features.schema import Column
from secateur_core.files import scratch_folder
from secateur_core.logs.log import read_log
from secateur_core.logs.splits import LABEL, TIME, UNIT
from secateur_core.settings import Settings

_MOST_ROWS = 100


@dataclass(frozen=True)
class Visit:
    """Rows that one unit was shown at one time."""

    time: float | None
    unit: str | None
    rows: list[dict[str, Any]]
    clicked: list[int]

    def request(self) -> dict[str, Any]:
        return {"unit": self.unit, "rows": self.rows}

    def feedback(self, request_id: str) -> dict[str, Any]:
        return {"request_id": request_id, "shown": list(range(len(self.rows))), "clicked": self.clicked}


def visits(rows: pl.DataFrame, columns: Sequence[Column]) -> Iterator[Visit]:
    """In the order of the rows. A row whose unit or time is not known is a visit of its own."""
    features = pl.DataFrame([rows[column.name] for column in columns]).iter_rows(named=True)
    about = zip(rows[TIME], rows[UNIT], rows[LABEL], features, strict=True)
    for (time, unit), group in groupby(about, key=lambda row: row[:2]):
        while part := list(islice(group, 1 if time is None or unit is None else _MOST_ROWS)):
            yield Visit(
                time, unit, [row[3] for row in part], [index for index, row in enumerate(part) if row[2]]
            )


def refuse_weights(settings: Settings) -> None:
    if settings.data.weight:
        raise InputError(
            "Feedback carries no sample weight, so a weighted log cannot be sent. Unset data.weight."
        )


def replay(data: str, url: str, settings: Settings, limit: int | None = None) -> dict[str, Any]:
    """Send a log, oldest row first, as fast as the service answers. The first refusal ends it."""
    refuse_weights(settings)
    counts, versions = Counter[str](), Counter[str]()
    with closing(Client(url, settings)) as client, scratch_folder() as workdir:
        # Times and lists go as the file spells them, since only the model knows their pattern and separator.
        columns = [
            Column(column["name"], "quantity" if column["kind"] == "quantity" else "id")
            for column in client.call(f"/v1/models/{settings.name}")["columns"]
        ]
        if not columns:
            raise InputError(f"Model {settings.name!r} at {url} takes tensors, and no log.")
        rows = read_log(data, settings.data, workdir, columns=columns).rows.sort(TIME, maintain_order=True)
        frame = (rows if limit is None else rows.head(limit)).collect()
        with progress("Replaying", frame.height) as advance:
            for visit in visits(frame, columns):
                try:
                    answer = client.call("/v1/predict", visit.request() | {"model": settings.name})
                    client.call("/v1/feedback", visit.feedback(answer["request_id"]))
                except SecateurError as error:
                    raise SecateurError(f"Stopped after {counts['rows']:,} rows. {error}") from None
                counts.update(requests=1, rows=len(visit.rows), clicks=len(visit.clicked))
                versions[answer["version"]] += len(visit.rows)
                advance(len(visit.rows))
    return {name: counts[name] for name in ("requests", "rows", "clicks")} | {"versions": dict(versions)}
