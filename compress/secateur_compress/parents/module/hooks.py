"""Seeing what goes through a model's layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn


@contextmanager
def watching(
    model: nn.Module,
    kinds: tuple[type[nn.Module], ...],
    hook: Callable[[str, nn.Module, Tensor, Tensor], None],
) -> Iterator[None]:
    """Call `hook` with the name, module, input and output whenever a layer of these kinds runs."""

    def call(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs:
            hook(name, module, inputs[0], output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, kinds):
                hooks.enter_context(module.register_forward_hook(partial(call, name)))
        yield
