"""Keeps a ranking model cheap and accurate in production."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import secateur_core  # noqa: F401  (switches telemetry off before onnxruntime and BentoML load)
from secateur_core.errors import InputError, SecateurError

if TYPE_CHECKING:
    from secateur.api import Feature, Result, Task, compare, compress, load, save
    from secateur.scoring.scorer import Scorer

__all__ = [
    "Feature",
    "InputError",
    "Result",
    "Scorer",
    "SecateurError",
    "Task",
    "compare",
    "compress",
    "load",
    "save",
]


def __getattr__(name: str) -> Any:
    """The Python interface needs torch, which neither the command line nor `Scorer` should wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'secateur' has no attribute {name!r}")
    return getattr(import_module("secateur.scoring.scorer" if name == "Scorer" else "secateur.api"), name)
