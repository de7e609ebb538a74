"""`nn.MultiheadAttention` ties its heads' total width to the model's. This stand-in lets heads go."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    # PyTorch's encoder layer reads these two, and then leaves its fused path alone.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = source.num_heads, source.head_dim
        self.batch_first, self.dropout = source.batch_first, source.dropout
        separate = source.q_proj_weight, source.k_proj_weight, source.v_proj_weight
        weights = separate if source.in_proj_weight is None else source.in_proj_weight.chunk(3)
        biases = [None] * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(_linear, weights, biases)
        self.out_proj = _linear(source.out_proj.weight, source.out_proj.bias)
        self.train(source.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        query, key, value = (
            projection(tensor).unflatten(-1, (-1, self.head_dim)).permute(order)
            for projection, tensor in ((self.q_proj, query), (self.k_proj, key), (self.v_proj, value))
        )
        scores = query @ key.transpose(-1, -2) * self.head_dim**-0.5
        if attn_mask is not None:
            by_head = attn_mask.unflatten(0, (-1, self.num_heads)) if attn_mask.ndim == 3 else attn_mask
            scores = _masked(scores, by_head)
        if key_padding_mask is not None:
            scores = _masked(scores, key_padding_mask[:, None, None])
        weights = functional.dropout(scores.softmax(-1), self.dropout, self.training)
        mixed = (weights @ value).permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        shown = (weights.mean(1) if average_attn_weights else weights) if need_weights else None
        return self.out_proj(mixed.flatten(2)), shown


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach().clone())
    return linear


def open_attention(model: nn.Module) -> None:
    """Swap each plain `nn.MultiheadAttention` in the model for an `Attention` that computes the same."""
    swapped: dict[nn.Module, Attention] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if (
            name
            and type(module) is nn.MultiheadAttention
            and module.bias_k is None
            and not module.add_zero_attn
        ):
            model.set_submodule(name, swapped.setdefault(module, Attention(module)))
