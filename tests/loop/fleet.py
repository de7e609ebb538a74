"""Replicas and a controller around one home, each of which can be cut off, killed or given a wrong clock.

Every request's price is its serial number, so a labelled row can be checked whatever its id was.
"""

import shutil
from contextlib import contextmanager, suppress

import msgspec
import numpy as np

from secateur.controller.tick import Controller
from secateur.labelling.exclusions import without
from secateur.labelling.labelled import ROW, list_labelled, read_rows
from secateur_core.errors import StoreError
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.logs.splits import LABEL
from secateur_core.settings import load_settings
from secateur_service.engine import Engine
from secateur_service.limits import Refusal
from tests.support.journal import kill
from tests.support.models import register_ranker

START, STEP, WINDOW = 1_800_000_000.0, 100.0, 600.0
ROWS, SHOWN = 40, [0, 1, 2]


class FlakyStore(Store):
    """With a disk of its own. It fails while it `is_away`, or once `writes_left` are used up."""

    def __init__(self, home, disk):
        super().__init__(home)
        self.scratch = self.scratch.with_name(f"local-{disk}")
        self.is_away, self.writes_left = False, float("inf")

    @contextmanager
    def _doing(self, action, key):
        self.writes_left -= action in ("write", "delete")
        if self.is_away or self.writes_left < 0:
            raise StoreError("The store is away.")
        with super()._doing(action, key):
            yield


class Replica:
    def __init__(self, fleet, offset):
        self.fleet, self.offset = fleet, offset
        self.store = FlakyStore(fleet.home, next(fleet.disks))
        self.start()

    def start(self):
        settings = self.fleet.settings
        self.engine = Engine(
            self.store, settings.serve, clock=lambda: self.fleet.now + self.offset, loop=settings.loop
        )
        self.engine.refresh()

    @property
    def writer(self):
        return self.engine.recorders["default"]._writer

    def upkeep(self):
        for chore in (self.engine.seal, self.engine.recorders["default"].tidy):
            with suppress(StoreError):
                chore()

    def restart(self):
        kill(self.writer)
        self.start()

    def vanish(self):
        """With its disk. Nobody can know of what it had not handed in."""
        self.fleet.acknowledged -= self.writer._shown - self.writer._published.shown
        kill(self.writer)
        shutil.rmtree(self.store.scratch)
        self.fleet.replicas.remove(self)


class Fleet:
    def __init__(self, home, seed=0, offsets=(0, 0), serve=None, **loop):
        loop = {"attribution_window": WINDOW, "replica_patience": WINDOW, "tick": STEP, "refresh": 0} | loop
        serve = {"workers": 1, "journal_seal_seconds": STEP} | (serve or {})
        self.settings, self.home, self.now = load_settings(serve=serve, loop=loop), home, START
        self.random, self.disks = np.random.default_rng(seed), iter(range(1_000))
        self.registry = Registry(FlakyStore(home, "controller"), clock=lambda: self.now + self.offset)
        self.offset, self.controller, self.snapshot = 0.0, None, None
        RolloutLog(self.registry).adopt_first(register_ranker(self.registry).version)
        self.replicas = [Replica(self, offset) for offset in offsets]
        self.clicks, self.acknowledged, self.due = [], 0, []
        """Each request's acknowledged clicks; the rows acknowledged as shown; feedback yet to be sent."""

    def any_replica(self):
        return self.replicas[self.random.integers(len(self.replicas))]

    def ask(self, replica=None, request_id=None, unit=None):
        """Returns the request's serial number, its id and its body."""
        serial, unit = len(self.clicks), unit or f"p{self.random.integers(60)}"
        self.clicks.append(set())
        items = {"item": [f"{each:x}" for each in self.random.integers(2**40, size=ROWS).tolist()]}
        sent = {
            "unit": unit,
            "request_id": request_id,
            "context": {"user": unit, "price": serial},
            "items": items,
        }
        body = msgspec.json.encode(sent)
        return serial, (replica or self.any_replica()).engine.rank(body).request_id, body

    def tell(self, serial, request_id, shown=(), clicked=(), replica=None):
        """False if it was refused. A `serial` of None is for a click that is too late to count."""
        body = msgspec.json.encode({"request_id": request_id, "shown": shown, "clicked": clicked})
        try:
            (replica or self.any_replica()).engine.feedback(body)
        except Refusal:
            return False
        self.acknowledged += len(shown)
        if serial is not None:
            self.clicks[serial].update(clicked)
        return True

    def visit(self, request_id=None, unit=None):
        serial, request_id, _ = self.ask(None, request_id, unit)
        if self.tell(serial, request_id, SHOWN):
            for row in np.flatnonzero(self.random.random(len(SHOWN)) < 0.3).tolist():
                self.due.append(
                    (self.now + self.random.uniform(0, WINDOW / 3), serial, request_id, (), [row])
                )

    def step(self, visits=0, *, control=True, visit=None):
        for _ in range(visits):
            (visit or self.visit)()
            self.now += STEP / 2 / visits
        self.now = START + ((self.now - START) // STEP + 1) * STEP - 1
        due, self.due = (
            [each for each in self.due if each[0] <= self.now],
            [each for each in self.due if each[0] > self.now],
        )
        for index in self.random.permutation(len(due)):
            self.tell(*due[index][1:])
        self.now += 1
        for replica in self.replicas:
            replica.upkeep()
        if control:
            self.control()

    def control(self, seconds=float("inf")):
        try:
            self.controller = self.controller or Controller(self.registry, self.settings)
            self.snapshot = self.controller.tick(seconds)
        except StoreError:
            self.controller = None

    def run(self, steps, visits=0, **options):
        for _ in range(steps):
            self.step(visits, **options)
        return self.snapshot

    def finish(self):
        """Until all that can be labelled is."""
        self.run(3)
        for _ in range(6):
            self.now += WINDOW
            self.step()
        return self.snapshot

    def labels(self):
        """Each label outside excluded periods, by its request's serial number and its row."""
        excluded, found = self.controller.labeller.state.excluded(self.registry), []
        for file in list_labelled(self.registry):
            found += without(read_rows(self.registry, file.key), excluded).select("price", ROW, LABEL).rows()
        labels = {(int(serial), row): label for serial, row, label in found}
        assert len(labels) == len(found), "An impression is labelled twice."
        return labels

    def check_labels(self):
        labels = self.labels()
        assert labels == {(serial, row): row in self.clicks[serial] for serial, row in labels}
        return labels

    def check(self):
        """No label is wrong, and the books balance. Returns them."""
        labels, books = self.check_labels(), self.snapshot.books
        assert (books.labelled, books.waiting) == (len(labels), 0)
        assert books.acknowledged == sum(books.states.values()) == self.acknowledged + books.only_clicked
        assert books.only_clicked <= books.excluded
        return books

    def close(self):
        for replica in self.replicas:
            replica.store.is_away = False
            replica.engine.close()
