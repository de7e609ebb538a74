"""Which recipe compresses a parent."""

from secateur_compress.parents.module.problem import Problem
from secateur_compress.parents.parent import Parent
from secateur_compress.pipeline.finalists import LIKELY, WORTH_A_TRY
from secateur_compress.pipeline.subject import Subject
from secateur_compress.recipes.compact.subject import CompactSubject
from secateur_compress.recipes.prune.subject import ModuleSubject, lessons_for, problem_of
from secateur_compress.teaching.lessons import Teaching
from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.settings import Settings


def prepare(parent: Parent, settings: Settings) -> tuple[Subject, tuple[str, ...]]:
    """The parent, ready for the search by its recipe, and what there is to say about that choice.

    Whether to fall back is decided on validation rows, so that the gate still runs only once.
    """
    asked = settings.compress.recipe or ("prune" if settings.prune.names_a_method else None)
    if asked == "compact" and not parent.is_ranker:
        raise InputError(
            "The compact recipe is for rankers. Give the task a schema, or use the recipe prune."
        )
    if asked == "prune" or not parent.is_ranker:
        return _pruning(parent, None, None, settings), ()
    if unused := sorted(settings.prune.model_dump(exclude_defaults=True)):
        say(
            f"The compact recipe has no use for prune.{', prune.'.join(unused)}. Set the recipe to prune "
            "for that."
        )
    teaching = Teaching(parent, settings)
    compact = CompactSubject(teaching, settings)
    searching = settings.compress.rate is None and settings.compress.latency_ms is None
    # A fixed rate or latency is asked for whatever the gate says, so only a plain failure changes its recipe.
    settled = compact.chance >= (LIKELY if searching else WORTH_A_TRY) or asked or parent.chance_fault
    if settled or not (problem := parent.problem()):
        return compact, ()
    note = (
        f"The compact form had a chance of only {compact.chance:.0%} to pass the gate, so the recipe is "
        "prune."
    )
    say(note)
    try:
        return _pruning(parent, problem, teaching, settings), (note,)
    except InputError as error:
        say(f"It cannot be pruned either, so the recipe stays compact. {error}")
        return compact, ()


def _pruning(
    parent: Parent, problem: Problem | None, teaching: Teaching | None, settings: Settings
) -> ModuleSubject:
    problem = problem_of(parent, settings, problem)
    return ModuleSubject(problem, settings, parent.folder, lessons_for(parent, problem, settings, teaching))
