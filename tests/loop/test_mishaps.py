"""Random mixes of everything that can go wrong between an acknowledgement and a label.

`MISHAP_SEEDS=1000:1200 pytest tests/loop/test_mishaps.py` runs other seeds, and more of them.
"""

import os
from contextlib import closing

import pytest

from tests.loop.fleet import SHOWN, WINDOW, Fleet, Replica

SEEDS = range(*map(int, os.environ.get("MISHAP_SEEDS", "0:4").split(":")))


def odd_visit(fleet):
    """Clients that choose ids, reuse them, retry, repeat themselves, and click too late."""
    draw = fleet.random.random()
    if draw < 0.6:
        fleet.visit(f"own-{len(fleet.clicks)}" if draw < 0.3 else None)
    elif draw < 0.7:
        fleet.visit(f"page-{fleet.random.integers(12)}")
    else:
        serial, request_id, body = fleet.ask(request_id=f"own-{len(fleet.clicks)}")
        if draw < 0.8:
            fleet.any_replica().engine.rank(body)
        if fleet.tell(serial, request_id, SHOWN, [0] * (draw < 0.75)) and draw > 0.9:
            fleet.tell(serial, request_id, SHOWN)
            fleet.due.append((fleet.now + 2.6 * WINDOW, None, request_id, (), [1]))


def traffic(fleet, steps, **options):
    fleet.run(steps, int(fleet.random.integers(2, 9)), visit=lambda: odd_visit(fleet), **options)


def length(fleet):
    """From a moment to three times the patience."""
    return int(fleet.random.integers(1, 19))


def outage(fleet):
    stores = [fleet.registry.store, *(replica.store for replica in fleet.replicas)]
    for store in stores:
        store.is_away = True
    traffic(fleet, length(fleet))
    lost = fleet.random.random() < 0.3
    if lost:
        stores.remove((replica := fleet.any_replica()).store)
        replica.vanish()
    # The controller is back first, and the replicas one by one.
    for store in stores:
        store.is_away = False
        fleet.run(int(fleet.random.integers(1, 9))) if not lost else fleet.control()
    if lost:
        fleet.replicas.append(Replica(fleet, replica.offset))


def partition(fleet):
    store = fleet.any_replica().store
    store.is_away = True
    traffic(fleet, length(fleet))
    store.is_away = False


def kill(fleet):
    odd_visit(fleet)
    fleet.any_replica().restart()


def lose_a_machine(fleet):
    for _ in range(5):
        odd_visit(fleet)
    (replica := fleet.any_replica()).vanish()
    fleet.replicas.append(Replica(fleet, replica.offset))


def redeploy(fleet):
    (replica := fleet.any_replica()).engine.close()
    replica.start()


def crash_the_controller(fleet):
    for _ in range(4):
        fleet.registry.store.writes_left = fleet.random.integers(8)
        traffic(fleet, 1)
    fleet.registry.store.writes_left = float("inf")


def stop_the_controller(fleet):
    fleet.controller = None
    traffic(fleet, 2 * length(fleet), control=False)
    fleet.control(seconds=0)


def jump_the_clock(fleet):
    fleet.offset = 86_400
    fleet.control()
    fleet.offset = 0


MISHAPS = (
    outage,
    partition,
    kill,
    lose_a_machine,
    redeploy,
    crash_the_controller,
    stop_the_controller,
    jump_the_clock,
)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_books_balance_and_no_label_is_wrong(tmp_path, seed):
    serve = {"journal_max_size": [40_000, 100_000, "1GiB"][seed % 3]}
    offsets = [(0, 0), (0, -90, 0), (60, -60), (0, 0, 0)][seed % 4]
    with closing(Fleet(tmp_path, seed, offsets, serve)) as fleet:
        traffic(fleet, 10)
        for _ in range(6):
            MISHAPS[fleet.random.integers(len(MISHAPS))](fleet)
            traffic(fleet, int(fleet.random.integers(1, 8)))
        # Labels come again, whatever has happened.
        fleet.finish()
        last = len(fleet.clicks)
        fleet.run(3, 3)
        fleet.finish()
        print(fleet.check())
        assert {serial for serial, _ in fleet.labels()} >= set(range(last, last + 9))
