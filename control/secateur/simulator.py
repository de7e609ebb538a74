"""Simulated traffic whose true click probability is known.

A click depends on the user, the item, how well they suit each other, the user's segment with the item's
category, the price and the device. `browser` never matters, and `banner` matters from a given time on. Every
trait is a hash of an id and the seed, so a world of a million ids holds no table of them.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import brentq
from scipy.special import expit

from secateur_core.settings.loop import DAY

CONTEXT = ("timestamp", "user", "segment", "device", "browser")
"""The columns that all candidates of a request share."""
ITEM = ("item", "category", "price", "banner")
FEATURES = CONTEXT + ITEM

Score = Callable[[pl.DataFrame], np.ndarray]
"""Takes raw rows, and returns a score for each."""

_SEGMENTS, _CATEGORIES, _BROWSERS, _BANNERS = 6, 8, 5, 4
_DEVICES = pl.Series(["phone", "desktop", "tablet"])
_DEVICE_EFFECTS = np.array([0.2, -0.2, 0.0])
_BANNER_EFFECTS = np.array([-1.2, -0.4, 0.4, 1.2])
_PART_ROWS = 500_000

BOT = "u-1"


@dataclass(frozen=True)
class World:
    """Times are Unix seconds. By default nothing changes, and a model learns it from 60,000 rows."""

    seed: int = 0
    users: int = 2_000
    items: int = 300
    """How many are on offer at any moment."""
    zipf: float = 0.8
    click_rate: float = 0.15
    """Of items shown at random."""
    click_delay: float = 60.0
    """The mean time from an impression to its click."""
    start: float = 1_767_225_600.0
    """When drift and the turnover of items begin: by default the start of 2026."""
    item_lifetime: float | None = None
    """How long an item is on offer before a new one takes its place."""
    drift_period: float | None = None
    """How long it takes for gradual drift to replace all tastes."""
    shift_at: float | None = None
    """When tastes change at once, by the share `shift` of a full replacement."""
    shift: float = 1.0
    banner_from: float | None = None
    daily_cycle: float = 0.0
    """How far the hour moves the logit of a click either way, and the traffic as a share of its mean."""
    weekly_cycle: float = 0.0
    """The same for the day of the week."""
    season: float | None = None
    """The length of a year in which the banner's effect grows from nothing, fades, and turns round."""
    day_shock: float = 0.0
    """The spread of a day's change in everyone's logit. Each category has one too, half as large."""
    bot_share: float = 0.0
    """Of requests, which all come from the user `BOT`. It never clicks."""


MILLION_IDS = World(users=800_000, items=200_000, zipf=0.9)


class Simulator:
    def __init__(self, world: World | None = None, clock: Callable[[], float] = time.time) -> None:
        self.world = world or World()
        self.clock = clock
        self._random = np.random.default_rng([self.world.seed, 1])
        self._normals = np.random.default_rng([self.world.seed, 2]).standard_normal(1 << 16)

    def requests(self, count: int, candidates: int = 1, *, over: float = 0.0) -> pl.DataFrame:
        """Raw rows, `candidates` in a row for each request, spread over the last `over` seconds."""
        return self._draw(self._random, self._times(count, self.clock() - over, self.clock()), candidates)

    def probability(self, rows: pl.DataFrame) -> np.ndarray:
        """The true chance that each raw row is clicked when it is shown at its `timestamp`."""
        return (
            expit(self._logits(rows) + self._passing(rows) + self._intercept)
            * (rows["user"] != BOT).to_numpy()
        )

    def busyness(self, times: np.ndarray) -> np.ndarray:
        """The traffic at each time, as a multiple of its mean."""
        hourly, daily = self._cycles(times)
        return np.maximum(1 + hourly, 0) * np.maximum(1 + daily, 0)

    def react(self, shown: pl.DataFrame) -> pl.DataFrame:
        """Adds `probability`, `click` and, for a click, the time `clicked_at`."""
        probability = self.probability(shown)
        click = self._random.random(shown.height) < probability
        moment = shown["timestamp"].to_numpy() + self._random.exponential(
            self.world.click_delay, shown.height
        )
        clicked_at = pl.Series(np.where(click, moment, np.nan), nan_to_null=True)
        return shown.with_columns(probability=probability, click=click.astype(np.int8), clicked_at=clicked_at)

    def show(
        self, requests: pl.DataFrame, scores: np.ndarray, candidates: int, top_k: int = 1
    ) -> pl.DataFrame:
        """`react` to the best of each request. Adds the `request`, the `row` within it and its `score`."""
        by_request = np.asarray(scores).reshape(-1, candidates)
        row = np.argsort(-by_request, axis=1, kind="stable")[:, :top_k]
        request = np.repeat(np.arange(len(row)), row.shape[1])
        index = request * candidates + row.ravel()
        about = {"request": request, "row": row.ravel(), "score": by_request.ravel()[index]}
        return self.react(requests[index].with_columns(**about))

    def traffic(
        self, count: int, score: Score, *, candidates: int = 10, top_k: int = 1, over: float = 0.0
    ) -> pl.DataFrame:
        """The impressions of `count` requests that `score` ranks."""
        requests = self.requests(count, candidates, over=over)
        return self.show(requests, score(requests), candidates, top_k)

    def log(self, rows: int, *, over: float = 30 * DAY) -> pl.DataFrame:
        """A click log of items shown at random in the last `over` seconds: the features and `click`."""
        return self.react(self.requests(rows, over=over)).select(*FEATURES, "click")

    def write_log(self, folder: Path, rows: int, *, over: float = 30 * DAY) -> None:
        """The same as a folder of Parquet files. Given enough rows, every user and item occurs."""
        folder.mkdir(parents=True, exist_ok=True)
        world, begin = self.world, self.clock() - over
        for part, first in enumerate(range(0, rows, _PART_ROWS)):
            index = np.arange(first, min(first + _PART_ROWS, rows))
            times = self._times(
                len(index), begin + over * first / rows, begin + over * (index[-1] + 1) / rows
            )
            users = _with_everyone(
                self._popular(self._random, world.users, len(index)), world.users, index, rows
            )
            slots = self._popular(self._random, world.items, len(index))
            # Counted from the other end, or a rare user would always meet the same rare item.
            slots = _with_everyone(slots, world.items, rows - 1 - index, rows)
            log = self.react(self._rows(self._random, times, users, slots, 1)).select(*FEATURES, "click")
            log.write_parquet(folder / f"part-{part:05d}.parquet", compression="lz4")

    def _times(self, count: int, begin: float, end: float) -> np.ndarray:
        times = np.sort(self._random.uniform(begin, end, count))
        if (self.world.daily_cycle or self.world.weekly_cycle) and begin < end:
            grid = np.linspace(begin, end, int(2 + min((end - begin) / 600, 1e6)))
            passed = np.append(0, np.cumsum(self.busyness(grid[1:]) + 1e-9))
            return np.interp((times - begin) / (end - begin) * passed[-1], passed, grid)
        return times

    def _cycles(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        turns = 2 * np.pi * times / DAY
        return -self.world.daily_cycle * np.cos(turns), self.world.weekly_cycle * np.sin(turns / 7)

    def _passing(self, rows: pl.DataFrame) -> np.ndarray:
        """The part of the logit that comes and goes."""
        world, times = self.world, rows["timestamp"].to_numpy()
        logits = np.add(*self._cycles(times))
        if world.season:
            logits += _BANNER_EFFECTS[_number(rows, "banner")] * np.sin(
                2 * np.pi * (times - world.start) / world.season
            )
        if world.day_shock:
            days = (times // DAY).astype(np.int64)
            of_category = self._normal(10, days * _CATEGORIES + _number(rows, "category"))
            logits += world.day_shock * (self._normal(9, days) + of_category / 2)
        return logits

    def _draw(self, random: np.random.Generator, times: np.ndarray, candidates: int) -> pl.DataFrame:
        users = self._popular(random, self.world.users, len(times))
        slots = self._popular(random, self.world.items, len(times) * candidates)
        if self.world.bot_share:
            users[random.random(len(users)) < self.world.bot_share] = int(BOT[1:])
        return self._rows(random, times, users, slots, candidates)

    @cached_property
    def _popularity(self) -> np.ndarray:
        return np.cumsum(np.arange(1.0, max(self.world.users, self.world.items) + 1) ** -self.world.zipf)

    def _popular(self, random: np.random.Generator, population: int, count: int) -> np.ndarray:
        return np.searchsorted(self._popularity, random.random(count) * self._popularity[population - 1])

    def _rows(
        self,
        random: np.random.Generator,
        times: np.ndarray,
        users: np.ndarray,
        slots: np.ndarray,
        candidates: int,
    ) -> pl.DataFrame:
        world, request = self.world, np.repeat(np.arange(len(times)), candidates)
        items = slots
        if world.item_lifetime:
            age = np.maximum(times[request] - world.start, 0) / world.item_lifetime
            items = slots + world.items * (age + self._hash(0, slots) % 1000 / 1000).astype(np.int64)
        context = pl.DataFrame(
            {
                "timestamp": times,
                "user": "u" + pl.Series(users).cast(pl.String),
                "segment": "s" + pl.Series(self._hash(1, users) % _SEGMENTS).cast(pl.String),
                "device": _DEVICES.gather(random.choice(3, len(times), p=[0.6, 0.3, 0.1])),
                "browser": "b" + pl.Series(random.integers(_BROWSERS, size=len(times))).cast(pl.String),
            }
        )
        price = np.exp(3 + 0.6 * self._normal(3, items) + 0.2 * random.standard_normal(len(items)))
        return context[request].with_columns(
            item=items,
            category="c" + pl.Series(self._hash(2, items) % _CATEGORIES).cast(pl.String),
            price=price.round(2),
            banner="n" + pl.Series(random.integers(_BANNERS, size=len(items))).cast(pl.String),
        )

    def _logits(self, rows: pl.DataFrame) -> np.ndarray:
        world, times = self.world, rows["timestamp"].to_numpy()
        users, items = _number(rows, "user"), rows["item"].cast(pl.Int64).to_numpy()
        phase = np.zeros(rows.height)
        if world.drift_period:
            phase += np.maximum(times - world.start, 0) / world.drift_period
        if world.shift_at is not None:
            phase += world.shift * (times >= world.shift_at)
        logits = (
            0.6 * self._normal(4, users)
            + 0.9 * self._taste(5, items, phase)
            + 0.9 * self._taste(6, _number(rows, "segment") * _CATEGORIES + _number(rows, "category"), phase)
            + 0.3 * self._normal(7, users) * self._normal(8, items)
            - 0.6 * (np.log(rows["price"].to_numpy()) - 3)
            + _DEVICE_EFFECTS[rows["device"].cast(pl.Enum(_DEVICES)).to_physical().to_numpy()]
        )
        if world.banner_from is not None:
            logits += _BANNER_EFFECTS[_number(rows, "banner")] * (times >= world.banner_from)
        return logits

    @cached_property
    def _intercept(self) -> float:
        random = np.random.default_rng([self.world.seed, 3])
        logits = self._logits(self._draw(random, np.full(20_000, self.world.start), 1))
        return brentq(lambda shift: expit(logits + shift).mean() - self.world.click_rate, -30, 30)

    def _taste(self, trait: int, ids: np.ndarray, phase: np.ndarray) -> np.ndarray:
        """A standard normal for each id, which turns into an unrelated one as the phase grows by 1."""
        if not phase.any():
            return self._normal(trait, ids)
        era, angle = phase.astype(np.int64), phase % 1 * np.pi / 2
        old, new = (self._normal(trait, ids + (age << 40)) for age in (era, era + 1))
        return np.cos(angle) * old + np.sin(angle) * new

    def _normal(self, trait: int, ids: np.ndarray) -> np.ndarray:
        return self._normals[self._hash(trait, ids) % len(self._normals)]

    def _hash(self, trait: int, ids: np.ndarray) -> np.ndarray:
        """SplitMix64's mixer."""
        mixed = ids.astype(np.uint64) + np.uint64(
            (self.world.seed * 64 + trait + 1) * 0x9E3779B97F4A7C15 % 2**64
        )
        mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
        return ((mixed ^ (mixed >> 31)) >> 1).astype(np.int64)


def _number(rows: pl.DataFrame, name: str) -> np.ndarray:
    return rows[name].str.slice(1).cast(pl.Int64).to_numpy()


def _with_everyone(drawn: np.ndarray, population: int, index: np.ndarray, rows: int) -> np.ndarray:
    """`drawn`, with evenly spaced rows of the log given to each member of the population in turn."""
    if rows < 2 * population:
        return drawn
    turn = index * population // rows
    return np.where(turn != (index - 1) * population // rows, turn, drawn)
