"""`register`."""

from typing import Annotated

import typer

from secateur.cli import common

app = typer.Typer()


@app.command()
def register(
    task: Annotated[str, typer.Option(help="module:function that returns a secateur.Task.")],
    home: common.Home = None,
    name: common.Name = None,
    as_json: common.Json = False,
) -> None:
    """Register your own PyTorch model as a dense parent, without compressing it."""
    settings, registry = common.open_home(home, name, task=task)
    from secateur_compress.jobs import register_task

    parent = register_task(registry, task, settings)
    figures = ", ".join(f"{metric} {value:.4f}" for metric, value in parent.test.items())
    result = {"version": parent.version, "kind": parent.kind, "test": parent.test}
    common.answer(as_json, result, f"{parent.version}: {task}, test {figures}")
