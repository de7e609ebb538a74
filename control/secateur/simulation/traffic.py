"""The simulator as the loop meets it: a first log, and users of a running service."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import polars as pl

from secateur.simulation.client import Client
from secateur.simulator import CONTEXT, FEATURES, ITEM, Simulator
from secateur.upkeep.training_rows import Rows
from secateur_core.features.conform import conform
from secateur_core.features.schema import Column
from secateur_core.home.manifest import Roles
from secateur_core.logs.splits import LABEL, TIME, UNIT, WEIGHT
from secateur_core.settings import Settings

COLUMNS = tuple(
    Column(name, "quantity" if name == "price" else "id") for name in FEATURES if name != "timestamp"
)
CANDIDATES, SHOWN = 12, 8
_BATCH = 25


def as_rows(log: pl.DataFrame) -> Rows:
    about: dict[str, Any] = {LABEL: "click", WEIGHT: pl.lit(1, pl.Float32), UNIT: "user", TIME: "timestamp"}
    frame = conform(log, COLUMNS).select(*(column.name for column in COLUMNS), **about)
    roles = Roles(label="click", time="timestamp", unit="user")
    return Rows(COLUMNS, roles, frame.lazy(), frame.select(pl.max(TIME)).item())


class Traffic:
    """Simulated users of the service. They see what it ranks highest, and click a moment later."""

    def __init__(self, simulator: Simulator, requests_a_second: float) -> None:
        self.simulator = simulator
        self.requests_a_second = requests_a_second
        self.requests = 0
        self.failure: Exception | None = None
        self._clicks: list[tuple[float, str, int]] = []

    @contextmanager
    def flowing(self, url: str, settings: Settings) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._send_until, args=(stop, Client(url, settings)), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _send_until(self, stop: threading.Event, client: Client) -> None:
        with closing(client):
            try:
                while not stop.is_set():
                    began = time.monotonic()
                    self._send_batch(client)
                    stop.wait(began + _BATCH / self.requests_a_second - time.monotonic())
            except Exception as error:
                self.failure = error

    def _send_batch(self, client: Client) -> None:
        simulator, ids, scores = self.simulator, [], []
        rows = simulator.requests(_BATCH, CANDIDATES)
        values = rows.to_dict(as_series=False)
        for first in range(0, rows.height, CANDIDATES):
            context = {name: values[name][first] for name in CONTEXT}
            items = {name: values[name][first : first + CANDIDATES] for name in ITEM}
            answer = client.call(
                "/v1/rank", {"unit": context["user"], "context": context, "items": items, "top_k": SHOWN}
            )
            client.call("/v1/feedback", {"request_id": answer["request_id"], "shown": answer["order"]})
            ids.append(answer["request_id"])
            scores += answer["scores"]
        self.requests += _BATCH
        clicked = simulator.show(rows, np.array(scores), CANDIDATES, SHOWN).drop_nulls("clicked_at")
        self._clicks += [
            (at, ids[request], row) for at, request, row in clicked["clicked_at", "request", "row"].rows()
        ]
        now, due = time.time(), dict[str, list[int]]()
        for at, request_id, row in self._clicks:
            if at <= now:
                due.setdefault(request_id, []).append(row)
        self._clicks = [click for click in self._clicks if click[0] > now]
        for request_id, clicks in due.items():
            client.call("/v1/feedback", {"request_id": request_id, "clicked": clicks})
