"""`secateur.save` and `secateur.load`, for the child of any parent by any recipe."""

import copy
from pathlib import Path

from torch import nn

from secateur_compress.learning.weights import Weights
from secateur_compress.parents.built_in.models import ARCHITECTURES
from secateur_compress.parents.module import storage
from secateur_compress.parents.module.student import Student
from secateur_compress.recipes.compact.form import Compact
from secateur_core.errors import InputError


def save(model: nn.Module, path: str | Path) -> None:
    """Write a model's weights and shape, without pickle."""
    (model.weights() if isinstance(model, Student) else storage.weights_of(model)).write(path)


def load(model: nn.Module | None, path: str | Path) -> nn.Module:
    """The stored model. A pruned module is a changed copy of `model`, any instance of its parent's class.

    A compact child and a built-in ranker are built from the file alone, and `model` may then be None.
    """
    stored = Weights.read(path)
    if shape := stored.header.shape:
        network = {**ARCHITECTURES, "compact": Compact}[shape.architecture](shape).eval()
        storage.restore(network, stored)
        return Student.of(network, stored) if stored.header.wiring else network
    if model is None:
        raise InputError(f"{path} holds a module of your own. Give an instance of its class to load it into.")
    loaded = copy.deepcopy(model)
    storage.restore(loaded, stored)
    return loaded.eval()
