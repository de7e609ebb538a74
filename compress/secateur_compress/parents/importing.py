"""Finding a user's function by its name."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from secateur_core.errors import InputError


def import_function(name: str, what: str) -> Callable[..., Any]:
    """The function that `module:function` names, looking in the current folder too. `what` is for errors."""
    module_name, _, function_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), function_name)):
        raise InputError(f"A {what} is named as module:function, such as models.click:build. Got {name!r}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = importlib.import_module(module_name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"The {what} {name} cannot be imported from {Path.cwd()}. {cause}") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise InputError(f"The module {module_name} has no function {function_name!r}.")
    return function
