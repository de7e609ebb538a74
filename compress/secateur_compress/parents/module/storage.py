"""A user's module as weights in its pruned shape, and back."""

from collections.abc import Mapping

from torch import Tensor, nn

from secateur_compress.learning.network import Network
from secateur_compress.learning.weights import Header, Weights
from secateur_compress.parents.module.attention import Attention, open_attention
from secateur_compress.parents.module.shapes import assign, head_sizes, set_head_sizes, tensors_of
from secateur_core.errors import InputError


def weights_of(model: nn.Module, extras: Mapping[str, Tensor] | None = None) -> Weights:
    opened = any(isinstance(module, Attention) for module in model.modules())
    shape = model.shape if isinstance(model, Network) else None
    return Weights(
        Header(shape=shape, heads=head_sizes(model), open_attention=opened), tensors_of(model), extras or {}
    )


def restore(model: nn.Module, stored: Weights) -> None:
    """Give the model the stored shape and weights."""
    if stored.header.open_attention:
        open_attention(model)
    if strangers := sorted(stored.tensors.keys() ^ tensors_of(model).keys()):
        raise InputError(
            f"The stored weights are of another architecture: only one of the two has {strangers[0]!r}."
        )
    assign(model, stored.tensors)
    set_head_sizes(model, stored.header.heads)
