"""Each change to a rollout, as a function from one revision to the next."""

from typing import Any

from secateur_core.errors import InputError
from secateur_core.home.refreshes import Refresh
from secateur_core.home.rollout import Actor, LiveRefresh, Ramp, Refreshes, Rollout, allocate, new_salt
from secateur_core.settings.loop import LoopSettings

KEPT_PREVIOUS, KEPT_SENT_BACK, MOST_SHADOWS = 5, 50, 4


def _revise(current: Rollout, action: str, by: Actor, reason: str, **changes: Any) -> Rollout:
    return current.model_copy(update={"action": action, "by": by, "reason": reason, "evidence": {}} | changes)


def _with_candidate(current: Rollout, candidate: str, share: float) -> dict[str, float]:
    """The incumbent gives up the share, so that a holdback keeps its own."""
    held = {current.holdback: current.shares[current.holdback]} if current.holdback else {}
    return {current.incumbent: 1 - share - sum(held.values()), candidate: share} | held


def _alone(version: str) -> dict[str, Any]:
    arms = allocate((), {version: 1.0})
    return {"incumbent": version, "arms": arms, "salt": new_salt(), "ramp": None, "holdback": None}


def _without(versions: tuple[str, ...], *dropped: str) -> tuple[str, ...]:
    return tuple(version for version in versions if version not in dropped)


def shadow(current: Rollout, version: str, stop: bool = False) -> Rollout:
    if stop:
        if version not in current.shadows:
            raise InputError(
                f"{version} is not a shadow. The shadows: {', '.join(current.shadows) or 'none'}."
            )
        shadows = _without(current.shadows, version)
        return _revise(current, "shadow", "operator", f"{version} is no longer a shadow.", shadows=shadows)
    if version == current.incumbent or version in current.rivals:
        raise InputError(f"{version} is in the rollout already.")
    if len(current.shadows) >= MOST_SHADOWS:
        raise InputError(f"There are {MOST_SHADOWS} shadows already. End one with `rollout shadow V --stop`.")
    reason = f"{version} is scored beside {current.incumbent}, and answers no request."
    return _revise(current, "shadow", "operator", reason, shadows=(*current.shadows, version))


def start(
    current: Rollout, version: str, by: Actor, reason: str, settings: LoopSettings, now: float
) -> Rollout:
    """A new experiment, in place of any that is running."""
    if version == current.incumbent:
        raise InputError(f"{version} is the incumbent already.")
    if version == current.holdback:
        current = current.model_copy(update={"holdback": None})
    ramp = Ramp(
        candidate=version,
        by=by,
        stages=(0.0, *settings.stages),
        stage_started=now,
        deadline=(current.paused_at or now) + settings.deadline,
    )
    return _revise(
        current,
        "start",
        by,
        reason,
        salt=new_salt(),
        arms=allocate((), _with_candidate(current, version, 0.0)),
        ramp=ramp,
        shadows=_without(current.shadows, version),
        sent_back=_without(current.sent_back, version),
    )


def advance(current: Rollout, reason: str, now: float) -> Rollout:
    assert current.ramp
    ramp = current.ramp.model_copy(update={"stage": current.ramp.stage + 1, "stage_started": now})
    arms = allocate(current.arms, _with_candidate(current, ramp.candidate, ramp.stages[ramp.stage]))
    return _revise(current, "advance", "controller", reason, ramp=ramp, arms=arms)


def promote(current: Rollout, version: str, by: Actor, reason: str) -> Rollout:
    if version == current.incumbent and not current.challengers:
        raise InputError(f"{version} is the incumbent already, and nothing is on trial.")
    previous = _without((*current.previous, current.incumbent), version)
    return _revise(
        current,
        "promote",
        by,
        reason,
        **_alone(version),
        shadows=_without(current.shadows, version) if version == current.incumbent else (),
        previous=previous[-KEPT_PREVIOUS:],
        sent_back=_without(current.sent_back, version),
    )


def end_trial(current: Rollout, action: str, by: Actor, reason: str) -> Rollout:
    """The incumbent takes all traffic again. Unless time merely ran out, the challengers are sent back."""
    sent_back = current.sent_back + (() if action == "expire" else current.challengers)
    alone = _alone(current.incumbent)
    return _revise(current, action, by, reason, **alone, sent_back=sent_back[-KEPT_SENT_BACK:])


def rollback(current: Rollout) -> Rollout:
    """End the trial; or else undo the incumbent's last refresh; or else return to the incumbent before it."""
    if current.challengers:
        reason = f"An operator sent {', '.join(current.challengers)} back."
        return end_trial(current, "rollback", "operator", reason)
    live = current.refreshes.live
    if live.undoable_for == current.incumbent or (live.number and not current.previous):
        return _undo_refresh(current)
    if not current.previous:
        raise InputError(f"There is nothing to roll back to: no version came before {current.incumbent}.")
    *earlier, version = current.previous
    return _revise(
        current,
        "rollback",
        "operator",
        f"An operator sent {current.incumbent} back, and returned to {version}.",
        **_alone(version),
        shadows=(),
        previous=tuple(earlier),
        sent_back=(*current.sent_back, current.incumbent)[-KEPT_SENT_BACK:],
    )


def refresh(current: Rollout, made: Refresh, by: Actor) -> Rollout:
    """One that has learnt nothing new only brings the others level, so a rollback passes over it."""
    before, versions = current.refreshes, ", ".join(made.versions)
    live = LiveRefresh(
        number=made.number,
        versions=tuple(made.versions),
        undoable_for=current.incumbent if made.rows else None,
    )
    what = (
        f"have learnt {made.rows:,} new rows"
        if made.rows
        else "have learnt the same rows, and no excluded one"
    )
    refreshes = Refreshes(live=live, replaced=before.live, taken_back=before.taken_back)
    return _revise(current, "refresh", by, f"Refresh {made.number}: {versions} {what}.", refreshes=refreshes)


def _undo_refresh(current: Rollout) -> Rollout:
    undone, earlier = (
        current.refreshes.live,
        current.refreshes.replaced.model_copy(update={"undoable_for": None}),
    )
    weights = f"refresh {earlier.number}" if current.incumbent in earlier.versions else "its own weights"
    reason = f"An operator took refresh {undone.number} back. {current.incumbent} answers with {weights}."
    if current.previous:
        reason += f" Another rollback returns to {current.previous[-1]}."
    return _taking_back(current, "rollback", "operator", reason, earlier, [undone])


def fall_back(current: Rollout, harm: str) -> Rollout:
    """Every version answers with its own weights. The harm may have come in with either of two refreshes."""
    refreshes = current.refreshes
    reason = (
        f"Refresh {refreshes.live.number} was taken back: {harm}. {current.incumbent} answers with its "
        "own weights."
    )
    return _taking_back(
        current, "fall back", "controller", reason, LiveRefresh(), [refreshes.replaced, refreshes.live]
    )


def _taking_back(
    current: Rollout, action: str, by: Actor, reason: str, live: LiveRefresh, undone: list[LiveRefresh]
) -> Rollout:
    taken_back = (*current.refreshes.taken_back, *(each.number for each in undone if each.number))
    return _revise(
        current, action, by, reason, refreshes=Refreshes(live=live, taken_back=taken_back[-KEPT_SENT_BACK:])
    )


def pause(current: Rollout, now: float) -> Rollout:
    if current.paused_at is not None:
        raise InputError("The rollout is paused already.")
    reason = "Paused: nothing moves forward by itself. Harm still sends a ramp's candidate back."
    return _revise(current, "pause", "operator", reason, paused_at=now)


def resume(current: Rollout, now: float) -> Rollout:
    if current.paused_at is None:
        raise InputError("The rollout is not paused.")
    ramp = current.ramp
    if ramp:
        ramp = ramp.model_copy(update={"deadline": ramp.deadline + now - current.paused_at})
    return _revise(current, "resume", "operator", "Resumed.", paused_at=None, ramp=ramp)


def approve(current: Rollout, settings: LoopSettings, now: float) -> Rollout:
    """Allow the next step that needs approval. The evidence for it is still needed."""
    if current.ramp is None:
        raise InputError(
            "No ramp is running, so there is nothing to approve. Begin one with `rollout start V`."
        )
    ramp = current.ramp
    stage = len(ramp.stages) - 1 if ramp.stage else 0
    # The time spent waiting for an operator says nothing against the candidate.
    deadline = max(ramp.deadline, (current.paused_at or now) + settings.deadline)
    ramp = ramp.model_copy(update={"approved_stage": stage, "deadline": deadline})
    reason = f"An operator approved {ramp.candidate} for {'all' if stage else 'live'} traffic."
    return _revise(current, "approve", "operator", reason, ramp=ramp)


def hold_back(current: Rollout, parent: str | None, share: float) -> Rollout:
    """Give the incumbent's dense parent a standing share, or with no parent take it away."""
    shares = {current.incumbent: 1 - share, parent: share} if parent else {current.incumbent: 1.0}
    reason = f"The dense {parent} holds {share:.2%} of units." if parent else "The dense holdback has ended."
    arms = allocate(current.arms, shares)
    return _revise(current, "holdback", "controller", reason, arms=arms, holdback=parent)
