"""Skips the taps of a convolution kernel that only ever meet padding.

A 3×3 kernel on a 1×1 map uses one tap of its nine. Networks made for large images and run on small ones spend
much of their time on the other eight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.nn import functional


def _forward(conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    window = []
    for size, kernel, stride, pad in zip(
        x.shape[-2:], conv.kernel_size, conv.stride, conv.padding, strict=True
    ):
        assert isinstance(pad, int)
        if size + 2 * pad - kernel >= stride or pad + size > kernel or x.ndim != 4:
            return nn.Conv2d.forward(conv, x)
        window.append(slice(pad, pad + size))
    # There is one output position and it sees the whole map, so this is a matrix product.
    weight = conv.weight[:, :, window[0], window[1]]
    return functional.linear(x.flatten(1), weight.flatten(1), conv.bias)[:, :, None, None]


@contextmanager
def skipping_padding(model: nn.Module) -> Iterator[None]:
    """Inside this block the model computes the same values from the same parameters, with less work."""
    plain = [
        conv
        for conv in model.modules()
        if type(conv) is nn.Conv2d
        and "forward" not in vars(conv)
        and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(conv.padding, str)
    ]
    for conv in plain:
        vars(conv)["forward"] = partial(_forward, conv)
    try:
        yield
    finally:
        for conv in plain:
            del vars(conv)["forward"]
