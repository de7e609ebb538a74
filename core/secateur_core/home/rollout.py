"""Who serves what: numbered revisions of a model's rollout, and the arm of a unit."""

import contextlib
import hashlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from secateur_core.errors import DamagedFile, InputError, StoreError
from secateur_core.home.formats import decode
from secateur_core.home.manifest import Record
from secateur_core.home.registry import Registry

FORMAT = 2
BUCKETS = 10_000
REPAIR = "Run `secateur rollout repair`, which returns to the last revision that can be read."
_REVISION_KEY = re.compile(r"/(\d{8})\.json$")

Actor = Literal["operator", "controller", "job"]


def bucket(salt: str, unit: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{salt}:{unit}".encode()).digest()[:4]) % BUCKETS


class Arm(Record):
    version: str
    ranges: tuple[tuple[int, int], ...]
    """Buckets, each range from its start up to but not including its end."""

    @property
    def share(self) -> float:
        return sum(end - start for start, end in self.ranges) / BUCKETS


class Ramp(Record):
    """A candidate that the controller moves from the shadow to all traffic, or sends back."""

    candidate: str
    by: Actor
    stages: tuple[float, ...]
    """The candidate's share at each stage. The first is 0: the shadow."""
    stage: int = 0
    stage_started: float
    deadline: float
    approved_stage: int | None = None
    """The stage that an operator has allowed it to leave."""

    @property
    def in_last_stage(self) -> bool:
        return self.stage == len(self.stages) - 1


class LiveRefresh(Record):
    """The refresh whose weights the versions answer with. Number 0 is none: they answer as registered."""

    number: int = 0
    versions: tuple[str, ...] = ()
    undoable_for: str | None = None
    """While this version is the incumbent, a rollback takes the refresh back before it does anything else."""


class Refreshes(Record):
    live: LiveRefresh = LiveRefresh()
    replaced: LiveRefresh = LiveRefresh()
    taken_back: tuple[int, ...] = ()
    """What these had learnt is left out of all later refreshes."""

    @property
    def newest(self) -> int:
        return max((self.live.number, *self.taken_back))


class Rollout(Record):
    format: int = FORMAT
    revision: int = 0
    time: float = 0.0
    salt: str
    incumbent: str
    """The version that others are compared with, and that answers when another arm's version cannot."""
    arms: tuple[Arm, ...]
    shadows: tuple[str, ...] = ()
    """Versions that the controller scores on the journal's rows. They answer no request."""
    ramp: Ramp | None = None
    holdback: str | None = None
    """The arm that stands for the incumbent's dense parent, and is no experiment."""
    paused_at: float | None = None
    previous: tuple[str, ...] = ()
    """Earlier incumbents that a rollback returns to, the latest last."""
    sent_back: tuple[str, ...] = ()
    refreshes: Refreshes = Refreshes()
    salt_revision: int = 0
    """The first revision with this salt and incumbent: where the present experiment began."""
    arms_revision: int = 0
    """The first revision with exactly these arms. Arms are compared only while they stay the same."""
    action: str = "split"
    by: Actor = "operator"
    reason: str
    evidence: dict[str, Any] = {}  # noqa: RUF012

    @property
    def shares(self) -> dict[str, float]:
        return {arm.version: arm.share for arm in self.arms}

    @property
    def challengers(self) -> tuple[str, ...]:
        """The versions on trial with live traffic, and the ramp's candidate even before it has any."""
        versions = [*self.shares, *([self.ramp.candidate] if self.ramp else [])]
        return tuple(dict.fromkeys(v for v in versions if v not in (self.incumbent, self.holdback)))

    @property
    def rivals(self) -> tuple[str, ...]:
        """Every version that is compared with the incumbent."""
        versions = [*self.challengers, *self.shadows, *([self.holdback] if self.holdback else [])]
        return tuple(dict.fromkeys(versions))

    def refresh_of(self, version: str) -> int:
        live = self.refreshes.live
        return live.number if version in live.versions else 0

    def bucket_versions(self) -> list[str]:
        """The version of each bucket, for the request path to index."""
        versions = [self.incumbent] * BUCKETS
        for arm in self.arms:
            for start, end in arm.ranges:
                versions[start:end] = [arm.version] * (end - start)
        return versions


class RolloutLog:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._prefix = f"{registry.prefix}/rollout"
        self._newest_seen = 0

    def _key(self, revision: int) -> str:
        return f"{self._prefix}/{revision:08d}.json"

    def revision(self, number: int) -> Rollout | None:
        """One revision. Polling for the number after the last one seen costs a single read."""
        document = self.registry.store.get(self._key(number))
        if document is None:
            return None
        what = f"Revision {number} of the rollout of {self.registry.name}"
        return decode(document, Rollout, FORMAT, what, REPAIR)

    def readable(self, number: int) -> Rollout | None:
        """None for one that is damaged, too."""
        with contextlib.suppress(DamagedFile):
            return self.revision(number)
        return None

    def newest_number(self) -> int:
        # The last one seen is listed again, in case it has been deleted.
        for seen in dict.fromkeys((max(self._newest_seen - 1, 0), 0)):
            keys = self.registry.store.sizes(self._prefix, after=self._key(seen))
            if numbers := [int(match[1]) for key in keys if (match := _REVISION_KEY.search(key))]:
                break
        self._newest_seen = max(numbers, default=0)
        return self._newest_seen

    def latest(self) -> Rollout | None:
        number = self.newest_number()
        return self.revision(number) if number else None

    def history(self) -> Iterator[Rollout]:
        """The revisions, newest first, without any that is damaged."""
        for number in range(self.newest_number(), 0, -1):
            with contextlib.suppress(StoreError):
                if rollout := self.revision(number):
                    yield rollout

    def commit(self, rollout: Rollout, after: Rollout | None) -> Rollout | None:
        """Store the revision that follows `after`. None means that another writer got there first."""
        number = after.revision + 1 if after else 1
        stamp = {
            "format": FORMAT,
            "revision": number,
            "time": self.registry.clock(),
            "salt_revision": number,
            "arms_revision": number,
        }
        if after and (after.salt, after.incumbent) == (rollout.salt, rollout.incumbent):
            stamp["salt_revision"] = after.salt_revision
            if after.arms == rollout.arms:
                stamp["arms_revision"] = after.arms_revision
        stamped = rollout.model_copy(update=stamp)
        created = self.registry.store.create(self._key(number), stamped.model_dump_json(indent=1).encode())
        return stamped if created else None

    def change(self, step: Callable[[Rollout | None], Rollout]) -> Rollout:
        """Apply a step to the latest revision, again if another writer gets in between."""
        while True:
            current = self.latest()
            if committed := self.commit(step(current), current):
                return committed

    def repair(self, highest_seen: int = 0, version: str | None = None) -> Rollout | None:
        """Put the last readable revision in force again, under a number that no other has had.

        `highest_seen` is that of a revision which may have been deleted. `version` gets all traffic if
        none can be read. None means that nothing is wrong.
        """
        while True:
            lost, last = max(self.newest_number(), highest_seen), next(self.history(), None)
            if not lost or self.readable(lost):
                return None
            cause = f"Revision {lost} was damaged or missing."
            if last:
                changes = {
                    "reason": f"{cause} An operator returned to revision {last.revision}.",
                    "evidence": {},
                }
            elif version:
                last, changes = (
                    split(None, {version: 100}, f"{cause} An operator gave {version} all traffic."),
                    {},
                )
            else:
                raise InputError(
                    f"No revision of the rollout of {self.registry.name} can be read. Name the version to "
                    "serve: `secateur rollout repair VERSION`."
                )
            # What was served in between is not known, so no experiment goes on from before.
            unknown = last.model_copy(update={"revision": lost, "salt": ""})
            repaired = last.model_copy(update=changes | {"action": "repair", "by": "operator"})
            if committed := self.commit(repaired, unknown):
                return committed

    def adopt_first(self, version: str) -> bool:
        """Give a version all traffic if nothing has any yet."""
        first = split(None, {version: 100}, f"{version} is the first version to pass the gate.")
        return self.latest() is None and bool(self.commit(first.model_copy(update={"action": "adopt"}), None))


def new_salt() -> str:
    return secrets.token_hex(8)


def allocate(earlier: tuple[Arm, ...], shares: Mapping[str, float]) -> tuple[Arm, ...]:
    """Arms with these shares, in which an arm that does not shrink keeps every bucket that it had."""
    edges = [round(edge * BUCKETS) for edge in itertools.accumulate(shares.values(), initial=0.0)]
    sizes = {
        version: end - start for version, (start, end) in zip(shares, itertools.pairwise(edges), strict=True)
    }
    held: dict[str, list[int]] = {version: [] for version in shares}
    for arm in earlier:
        if arm.version in held:
            held[arm.version] = [b for span in arm.ranges for b in range(*span)][: sizes[arm.version]]
    free = iter(sorted(set(range(BUCKETS)).difference(*held.values())))
    for version, buckets in held.items():
        buckets += itertools.islice(free, sizes[version] - len(buckets))
    return tuple(
        Arm(version=version, ranges=_ranges(buckets)) for version, buckets in held.items() if buckets
    )


def _ranges(buckets: list[int]) -> tuple[tuple[int, int], ...]:
    members = set(buckets)
    starts = sorted(b for b in members if b - 1 not in members)
    ends = sorted(b + 1 for b in members if b + 1 not in members)
    return tuple(zip(starts, ends, strict=True))


def split(current: Rollout | None, percents: Mapping[str, float], reason: str) -> Rollout:
    """A fixed split. While a challenger stays in it, it is the same experiment, with the same salt."""
    for version, percent in percents.items():
        if not (percent == 0 or 100 / BUCKETS <= percent <= 100):
            raise InputError(f"The share of {version} has to be 0, or from 0.01 to 100, and is {percent:g}.")
    if abs(sum(percents.values()) - 100) > 1e-6:
        raise InputError(f"The shares have to add up to 100, and add up to {sum(percents.values()):g}.")
    shares = {version: percent / 100 for version, percent in percents.items() if percent}
    largest = max(shares, key=shares.__getitem__)
    if current is None:
        return Rollout(salt=new_salt(), incumbent=largest, arms=allocate((), shares), reason=reason)
    goes_on = any(version in shares for version in current.shares if version != current.incumbent)
    incumbent = current.incumbent if current.incumbent in shares else largest
    return Rollout(
        salt=current.salt if goes_on else new_salt(),
        incumbent=incumbent,
        arms=allocate(current.arms if goes_on else (), shares),
        shadows=tuple(v for v in current.shadows if v not in shares and incumbent == current.incumbent),
        paused_at=current.paused_at,
        previous=current.previous + ((current.incumbent,) if incumbent != current.incumbent else ()),
        sent_back=tuple(version for version in current.sent_back if version not in shares),
        refreshes=current.refreshes,
        reason=reason,
    )
