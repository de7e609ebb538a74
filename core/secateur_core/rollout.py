"""Who serves what: numbered revisions of a model's rollout, and the arm of a unit."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from secateur_core.errors import InputError
from secateur_core.formats import require_format
from secateur_core.manifest import Record
from secateur_core.registry import Registry

FORMAT = 1
BUCKETS = 10_000


def bucket(salt: str, unit: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{salt}:{unit}".encode()).digest()[:4]) % BUCKETS


class Arm(Record):
    version: str
    ranges: tuple[tuple[int, int], ...]
    """Buckets, each range from its start up to but not including its end."""


class Rollout(Record):
    format: int = FORMAT
    revision: int = 0
    time: float = 0.0
    salt: str
    incumbent: str
    """The version that answers when another arm's version cannot."""
    arms: tuple[Arm, ...]
    reason: str
    evidence: dict[str, Any] = {}  # noqa: RUF012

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

    def _key(self, revision: int) -> str:
        return f"{self._prefix}/{revision:08d}.json"

    def revision(self, number: int) -> Rollout | None:
        """One revision. Polling for the number after the last one seen costs a single read."""
        document = self.registry.store.get(self._key(number))
        if document is None:
            return None
        require_format(document, FORMAT, f"Revision {number} of the rollout of {self.registry.name}")
        return Rollout.model_validate_json(document)

    def latest(self) -> Rollout | None:
        keys = list(self.registry.store.sizes(self._prefix))
        return self.revision(int(keys[-1][-13:-5])) if keys else None

    def commit(self, rollout: Rollout, after: Rollout | None) -> Rollout | None:
        """Store the revision that follows `after`. None means that another writer got there first."""
        number = after.revision + 1 if after else 1
        stamped = rollout.model_copy(update={"revision": number, "time": self.registry.clock()})
        created = self.registry.store.create(self._key(number), stamped.model_dump_json(indent=1).encode())
        return stamped if created else None

    def change(self, step: Callable[[Rollout | None], Rollout]) -> Rollout:
        while True:
            current = self.latest()
            if committed := self.commit(step(current), current):
                return committed

    def adopt_first(self, version: str) -> bool:
        """Give a version all traffic if nothing has any yet."""
        reason = f"{version} is the first version to pass the gate."
        return self.latest() is None and bool(self.commit(split(None, {version: 100}, reason), None))


def split(current: Rollout | None, percents: Mapping[str, float], reason: str) -> Rollout:
    if abs(sum(percents.values()) - 100) > 1e-6:
        raise InputError("The shares have to add up to 100.")
    arms, start = [], 0
    for version, percent in percents.items():
        end = start + round(percent * BUCKETS / 100)
        arms.append(Arm(version=version, ranges=((start, end),)))
        start = end
    incumbent = current.incumbent if current and current.incumbent in percents else arms[0].version
    return Rollout(salt=secrets.token_hex(8), incumbent=incumbent, arms=tuple(arms), reason=reason)
