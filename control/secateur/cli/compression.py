"""`train` and `compress`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secateur.cli import common
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder

if TYPE_CHECKING:
    from secateur_compress.parents.parent import Parent
    from secateur_compress.parents.reading import LogFiles
    from secateur_core.home.manifest import Manifest, Verdict
    from secateur_core.home.registry import Registry
    from secateur_core.settings import Settings

app = typer.Typer()

_DATA_HELP = "The click log: CSV, TSV, JSON Lines or Parquet, as a file, a folder, a glob or s3://…."
Valid = Annotated[str | None, typer.Option(help="Validation rows, in place of a share of DATA.")]
Test = Annotated[str | None, typer.Option(help="Test rows, in place of a share of DATA.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default CUDA if there is one.")]


def _method_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel="The prune recipe")


def _own_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel="Your own ranker as the parent")


@app.command()
def train(
    data: Annotated[str, typer.Argument(help=_DATA_HELP)],
    label: common.Label = None,
    arch: common.Arch = None,
    valid: Valid = None,
    test: Test = None,
    time: common.Time = None,
    unit: common.Unit = None,
    weight: common.Weight = None,
    position: common.Position = None,
    group: common.Group = None,
    negative_rate: common.NegativeRate = None,
    drop: common.Drop = None,
    seed: common.Seed = None,
    device: Device = None,
    home: common.Home = None,
    name: common.Name = None,
    as_json: common.Json = False,
) -> None:
    """Train a dense parent on a click log, and register it."""
    settings, registry = common.open_home(
        home,
        name,
        data={"label": label, "time": time, "unit": unit, "weight": weight, "drop": drop or None}
        | {"position": position, "group": group, "negative_rate": negative_rate},
        train={"arch": arch, "seed": seed, "device": device},
    )
    parent = _train(registry, settings, data, valid, test)
    result = {"version": parent.version, "test": parent.test, "notes": parent.notes}
    common.answer(as_json, result, _describe_parent(parent))


@app.command()
def compress(
    data: Annotated[
        str | None, typer.Argument(help=f"{_DATA_HELP} Without it, the parent's own rows.")
    ] = None,
    label: common.Label = None,
    parent: Annotated[str | None, typer.Option(help="The dense version to compress (the newest).")] = None,
    task: Annotated[str | None, typer.Option(help="module:function that returns a secateur.Task.")] = None,
    parent_function: Annotated[
        str | None, _own_option("module:function from a polars DataFrame of raw rows to probabilities.")
    ] = None,
    parent_onnx: Annotated[Path | None, _own_option("An ONNX file that reads the log's columns.")] = None,
    parent_column: Annotated[
        str | None, _own_option("The column of DATA that holds your model's scores.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="compact (the default for a ranker) or prune.")] = None,
    budget: common.Budget = None,
    metric: common.Metric = None,
    slices: common.Slice = None,
    goal: common.Goal = None,
    rate: Annotated[str | None, typer.Option(help="Remove this share of the parameters; no search.")] = None,
    latency_ms: Annotated[
        float | None, typer.Option(help="Take the mildest model that is this fast.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column never to drop, or *. May be repeated.")
    ] = None,
    cluster: Annotated[str | None, typer.Option(help="A Dask scheduler to run scans and trials on.")] = None,
    arch: common.Arch = None,
    valid: Valid = None,
    test: Test = None,
    time: common.Time = None,
    unit: common.Unit = None,
    weight: common.Weight = None,
    position: common.Position = None,
    group: common.Group = None,
    negative_rate: common.NegativeRate = None,
    drop: common.Drop = None,
    seed: common.Seed = None,
    device: Device = None,
    compare: Annotated[
        bool, _method_option("Run every criterion side by side, and register nothing.")
    ] = False,
    criterion: Annotated[
        str | None, _method_option("magnitude, gradient, l1, l2, entropy or combined.")
    ] = None,
    method: Annotated[str | None, _method_option("structured, unstructured, rigl or sr-ste.")] = None,
    pattern: Annotated[str | None, _method_option("N:M sparsity, such as 2:4.")] = None,
    allocation: Annotated[str | None, _method_option("sensitivity, equal or global.")] = None,
    protect: Annotated[list[str] | None, _method_option("A layer to leave whole. May be repeated.")] = None,
    schedule: Annotated[str | None, _method_option("gradual or one-shot.")] = None,
    recovery: Annotated[str | None, _method_option("distil or finetune.")] = None,
    epochs: Annotated[float | None, _method_option("Epochs of recovery for a finalist.")] = None,
    learning_rate: Annotated[float | None, _method_option("The learning rate of recovery.")] = None,
    home: common.Home = None,
    name: common.Name = None,
    as_json: common.Json = False,
) -> None:
    """Find the cheapest model that is provably as good as its parent, and register it."""
    settings, registry = common.open_home(
        home,
        name,
        task=task,
        data={"label": label, "time": time, "unit": unit, "weight": weight, "drop": drop or None}
        | {"position": position, "group": group, "negative_rate": negative_rate},
        train={"arch": arch, "seed": seed, "device": device},
        compress={
            "recipe": recipe,
            "budget": budget,
            "metric": metric,
            "slice": slices or None,
            "goal": goal,
            "rate": rate,
            "latency_ms": latency_ms,
            "keep": keep or None,
            "cluster": cluster,
        },
        prune={
            "criterion": criterion,
            "method": method,
            "pattern": pattern,
            "allocation": allocation,
            "protect": protect or None,
            "schedule": schedule,
            "recovery": recovery,
            "epochs": epochs,
            "learning_rate": learning_rate,
        },
    )
    outside = {
        "--parent-function": parent_function,
        "--parent-onnx": parent_onnx,
        "--parent-column": parent_column,
    }
    own = [option for option, given in outside.items() if given is not None]
    if own and (len(own) > 1 or parent or task or arch):
        raise InputError(
            f"{own[0]} names the parent. Give no other --parent option, --task or --arch with it."
        )
    if own and not data:
        raise InputError(f"{own[0]} needs DATA: the log that the child learns from and is judged on.")
    if own and (compare or settings.compress.recipe == "prune" or settings.prune.names_a_method):
        raise InputError(f"The prune recipe cuts a PyTorch module. With {own[0]}, use the compact recipe.")
    if task and data:
        raise InputError("Give DATA or --task, not both: a task brings its own rows.")
    if not data and (valid or test or arch):
        raise InputError(
            "--valid, --test and --arch need DATA. Without it, the parent's stored rows are used."
        )
    from secateur_core.console import say

    with scratch_folder() as scratch, scratch_folder() as folder:
        if data and own:
            from secateur_compress.parents.reading import LogFiles

            log = LogFiles(data, valid, test, settings, scratch)
            theirs = _outside_parent(log, parent_function, parent_onnx, parent_column, folder)
            from secateur_compress.jobs import compress_outside_parent

            return _announce(registry, compress_outside_parent(registry, theirs, settings), as_json)
        splits = None
        if parent:
            dense = registry.parent(parent)
            if data:
                from secateur.upkeep.fresh_rows import load_fresh_splits

                splits = load_fresh_splits(registry, dense, settings, data, scratch, valid, test)
        elif task:
            from secateur_compress.jobs import register_task

            dense = register_task(registry, task, settings)
        elif data:
            dense = _train(registry, settings, data, valid, test)
            say(_describe_parent(dense))
        else:
            from secateur.upkeep.fresh_rows import default_parent

            dense = default_parent(registry)
        _require_roles(dense, position=position, group=group)
        from secateur_compress import jobs

        if not compare:
            return _announce(registry, jobs.compress(registry, dense, settings, splits=splits), as_json)
        comparison = jobs.compare_criteria(registry, dense, settings)
        return common.answer(as_json, comparison.model_dump(mode="json"), comparison.text)


def _require_roles(parent: "Manifest", **given: str | None) -> None:
    from secateur_core.logs.names import folded

    for role, name in given.items():
        if name and not (parent.roles and folded(parent.roles.columns.get(role, "")) == folded(name)):
            raise InputError(
                f"{parent.version} was not trained with --{role} {name}. Give it when a parent is trained."
            )


def _outside_parent(
    log: "LogFiles", function: str | None, file: Path | None, column: str | None, folder: Path
) -> "Parent":
    from secateur_compress.parents.importing import import_function
    from secateur_compress.parents.onnx_file.parent import onnx_parent
    from secateur_compress.parents.scored import column_parent, function_parent

    if function is not None:
        return function_parent(log, import_function(function, "parent function"), function, folder)
    if file is not None:
        return onnx_parent(log, file.expanduser(), folder)
    return column_parent(log, column or "", folder)


def _train(
    registry: "Registry", settings: "Settings", data: str, valid: str | None, test: str | None
) -> "Manifest":
    from secateur_core.logs.splitting import load_splits
    from secateur_core.quality.outcomes import Outcomes

    with scratch_folder() as scratch:
        seed, target = settings.train.seed, settings.compress.target
        splits = load_splits(
            data, settings.data, scratch, valid=valid, test=test, seed=seed, slices=target.slices
        )
        Outcomes.of(splits.test.collect(), splits.roles, target.metric).require_groups()
        # Only now, so that a bad file is refused without waiting for torch to load.
        from secateur_compress.jobs import train_parent

        return train_parent(registry, splits, settings)


def _describe_parent(parent: "Manifest") -> str:
    figures = f"test AUC {parent.test['auc']:.4f}, log loss {parent.test['log_loss']:.4f}"
    return "\n".join([f"{parent.version}: dense {parent.architecture}, {figures}", *parent.notes])


def _details(gate: "Verdict") -> Iterator[str]:
    if gate.top_pick_changes is not None:
        grouped = (name for name in gate.parent if name == "gauc" or name.startswith("ndcg"))
        changes = "".join(
            f"{name.upper()} {gate.parent[name]:.4f} → {gate.candidate[name]:.4f}. " for name in grouped
        )
        yield f"{changes}The top pick changes in {gate.top_pick_changes:.1%} of the groups."
    if tested := [each for each in gate.slices if each.lower_bound is not None]:
        worst = max(tested, key=lambda each: each.lower_bound or 0)
        yield f"Of the slices, {worst.name!r} fares worst: it loses {worst.loss:.3%} on {worst.rows:,} rows."


def _announce(registry: "Registry", child: "Manifest", as_json: bool) -> None:
    from secateur_core.home.manifest import REPORT
    from secateur_core.home.rollout import RolloutLog

    assert child.gate is not None
    figures, report = child.figures, registry.file(child, REPORT)
    if not child.gate.passed:
        standing = "It failed the gate, and takes no traffic."
    elif RolloutLog(registry).adopt_first(child.version):
        standing = "It takes all traffic. Serve it with `secateur serve`."
    else:
        standing = f"The rollout is unchanged. Ramp it up with `secateur rollout start {child.version}`."
    result = {
        "version": child.version,
        "parent": child.parent,
        "recipe": child.recipe,
        **figures.model_dump(
            include={"speedup", "size_ratio", "onnx_bytes", "vocabulary_bytes", "latency_ms"}
        ),
        "gate": child.gate.model_dump(mode="json"),
        "notes": child.notes,
        "report": str(report),
    }
    lines = (
        f"{child.version}: {figures.speedup:.1f}× faster and {figures.size_ratio:.1f}× smaller "
        f"than {'the stand-in for ' * child.has_stand_in}{child.parent}.",
        child.gate.reason,
        *_details(child.gate),
        *child.notes,
        f"Report: {report}",
        standing,
    )
    common.answer(as_json, result, "\n".join(lines))
