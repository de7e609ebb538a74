"""Keeping the journal within its age and size, at a cost that grows with neither.

The workers share a note of each hour's size, so that a round lists only the hours that have changed.
"""

import math
from collections.abc import Iterable

import msgspec

from secateur_core.home.formats import load_cached
from secateur_core.home.registry import Registry
from secateur_core.journal import segments
from secateur_core.journal.segments import Segment, hour_of
from secateur_core.settings.loop import HOUR

FORMAT = 1
FULL = 0.9
"""The share of its size that the journal is cut back to. The rest is for what comes before the next round."""
_BUSY_SECONDS = 600.0
_HOURS_A_ROUND = 6


class _Part(msgspec.Struct):
    size: int = 0
    listed: float = 0.0
    start: float = 0.0
    end: float = 0.0


class Usage(msgspec.Struct):
    time: float = 0.0
    hours: dict[str, _Part] = {}
    format_1: _Part = msgspec.field(default_factory=_Part)
    writers: int = 1
    """How many have lately handed in a segment."""
    max_age: float | None = None
    """The service's setting, for a command that has not been given one."""
    format: int = FORMAT

    @property
    def size(self) -> int:
        return self.format_1.size + sum(part.size for part in self.hours.values())


def _key(registry: Registry) -> str:
    return f"{registry.prefix}/journal/usage.json"


def load_usage(registry: Registry) -> Usage:
    return load_cached(registry, _key(registry), Usage, FORMAT) or Usage()


def trim(registry: Registry, usage: Usage, max_size: float, max_age: float, added: Iterable[str]) -> int:
    """Delete what is past its age, and then the oldest. Returns the bytes that went before their time.

    `added` are the hours that the caller has added to.
    """
    store, now = registry.store, registry.clock()
    horizon = now - max_age
    usage.hours = {
        hour: usage.hours.get(hour, _Part()) for hour in store.folders(segments.hours_folder(registry))
    }
    changed = {*added, *(hour for hour in usage.hours if hour >= hour_of(now - _BUSY_SECONDS))}
    # The longest unseen are looked at too. That measures an unknown journal, and mends a wrong note.
    stale = sorted(usage.hours, key=lambda hour: usage.hours[hour].listed)[:_HOURS_A_ROUND]
    changed.update(hour for hour in stale if not usage.hours[hour].listed or hour == stale[0])
    busy = set()
    for hour in changed & usage.hours.keys():
        listing = segments.list_hour(registry, hour)
        usage.hours[hour] = _summed(listing, now)
        busy |= {segment.writer for segment in listing if segment.end > now - _BUSY_SECONDS}

    evicted = _trim_format_1(registry, usage, horizon, usage.size - FULL * max_size)
    excess = usage.size - FULL * max_size
    for hour, part in sorted(usage.hours.items()):
        if excess <= 0 and (hour > hour_of(horizon) or part.start >= horizon):
            break
        listing = segments.list_hour(registry, hour)
        excess += sum(listing.values()) - part.size
        for segment, size in list(listing.items()):
            if excess > 0 or segment.start < horizon:
                evicted += _delete(registry, segment, size, horizon)
                excess -= listing.pop(segment)
        usage.hours[hour] = _summed(listing, now)
    usage.time, usage.writers, usage.max_age = now, max(len(busy), 1), max_age
    store.put(_key(registry), msgspec.json.encode(usage))
    return evicted


def _summed(listing: dict[Segment, int], now: float) -> _Part:
    return _Part(sum(listing.values()), now, min((segment.start for segment in listing), default=0.0))


def _delete(registry: Registry, segment: Segment, size: int, horizon: float) -> int:
    registry.store.delete(segment.key)
    return size if segment.start >= horizon else 0


def _trim_format_1(registry: Registry, usage: Usage, horizon: float, excess: float) -> int:
    """These lie in one folder, which is gone through once an hour, and whenever a tenth of it has to go."""
    part, now, cut = usage.format_1, registry.clock(), horizon
    if excess > 0 and part.size:
        cut = max(cut, part.start + (part.end - part.start + 1e-3) * max(excess / part.size, 0.1))
    elif abs(now - part.listed) < min(HOUR, now - horizon):
        return 0
    left, evicted = _Part(0, now, math.inf), 0
    for key, size in registry.store.scan(segments.format_1_folder(registry)):
        if key.endswith(segments.SUFFIX):
            if (segment := segments.segment_at(key)).start < cut:
                evicted += _delete(registry, segment, size, horizon)
            else:
                left = _Part(
                    left.size + size, now, min(left.start, segment.start), max(left.end, segment.start)
                )
    usage.format_1 = left if left.size else _Part(listed=now)
    if (excess := excess + left.size - part.size) > 0 and left.size:
        evicted += _trim_format_1(registry, usage, horizon, excess)
    return evicted


def expired(registry: Registry, max_age: float) -> dict[str, int]:
    """The keys of all segments that are past their age, with their sizes."""
    horizon = registry.clock() - max_age
    found = segments.list_format_1(registry)
    for hour in registry.store.folders(segments.hours_folder(registry)):
        if hour <= hour_of(horizon):
            found |= segments.list_hour(registry, hour)
    return {segment.key: size for segment, size in found.items() if segment.start < horizon}
