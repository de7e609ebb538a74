"""Models whose code makes cutting hard."""

import copy

import pytest
import torch
from torch import nn

import secateur
from secateur_compress.parents.module.attention import open_attention
from secateur_compress.parents.module.batches import Signature
from secateur_compress.parents.module.wrappers import Wrapper
from secateur_compress.recipes.prune.coupling import find_groups
from secateur_compress.recipes.prune.groups import shrink
from secateur_compress.recipes.prune.padding import skipping_padding


class Hidden(nn.Module):
    def __init__(self, between, after=16):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(8, 16), nn.Linear(after, 12), nn.Linear(12, 3)
        self.between = between

    def forward(self, x):
        return self.last(self.second(self.between(self.first(x))).relu())


class FusedAttention(nn.Module):
    def __init__(self, interleaved):
        super().__init__()
        self.qkv, self.proj = nn.Linear(8, 48), nn.Linear(16, 3)
        self.num_heads, self.interleaved = 4, interleaved

    def forward(self, x):
        packed = self.qkv(x)
        if self.interleaved:
            parts = packed.unflatten(-1, (self.num_heads, 3, 4)).permute(3, 0, 2, 1, 4)
        else:
            parts = packed.unflatten(-1, (3, self.num_heads, 4)).permute(2, 0, 3, 1, 4)
        return self.proj(
            nn.functional.scaled_dot_product_attention(*parts.unbind(0)).transpose(1, 2).flatten(2)
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = nn.Linear(8, 16), nn.LSTM(16, 16, batch_first=True)
        self.second, self.last = nn.Linear(16, 12), nn.Linear(12, 3)

    def forward(self, x):
        return self.last(self.second(self.lstm(self.first(x))[0]).relu())


def groups_of(model, *shape):
    torch.manual_seed(0)
    inputs = (torch.randn(4, *shape),)
    return *find_groups(Wrapper(model, Signature.of(model, inputs[0])).eval(), inputs), inputs[0]


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (Hidden(lambda x: x.view(-1, 16)), (8,), "fixes its width"),
        (Hidden(lambda x: x.cumsum(1)), (8,), "order of its units"),
        (Hidden(lambda x: x.flip(1)), (8,), "order of its units"),
        (Hidden(lambda x: x * torch.arange(16)), (8,), "order of its units"),
        (Hidden(lambda x: nn.functional.glu(x), after=8), (8,), ""),
        (Hidden(lambda x: x[:, :8], after=8), (8,), ""),
        (Recurrent(), (5, 8), "LSTM"),
    ],
)
def test_a_layer_that_cannot_be_cut_is_named_and_the_others_still_are(model, shape, reason):
    groups, whole, _ = groups_of(model, *shape)
    assert [group.name for group in groups] == ["second"]
    assert reason in whole["first"]
    assert "output" in whole["last"]


def test_a_grouped_convolution_is_left_whole():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1),
        nn.Conv2d(8, 8, 1, groups=2),
        nn.Conv2d(8, 8, 1),
        nn.ConvTranspose2d(8, 6, 2),
        nn.Conv2d(6, 2, 1),
    )
    groups, whole, _ = groups_of(model, 3, 4, 4)
    assert [group.name for group in groups] == ["2", "3"]
    assert "grouped" in whole["0"] and "grouped" in whole["1"]


@pytest.mark.parametrize("interleaved", [False, True])
def test_heads_go_from_a_fused_projection_and_come_back_from_disk(interleaved, tmp_path):
    model = FusedAttention(interleaved)
    groups, _, x = groups_of(model, 5, 8)
    shrunk, masked = copy.deepcopy(model), copy.deepcopy(model)
    shrink(shrunk, groups, {"qkv": torch.tensor([0, 2, 3])})
    masked.proj.weight.data[:, 4:8] = 0
    secateur.save(shrunk, tmp_path / "weights")
    loaded = secateur.load(model, tmp_path / "weights")
    assert (loaded.num_heads, loaded.qkv.out_features, model.num_heads) == (3, 36, 4)
    assert torch.allclose(loaded(x), masked(x), atol=1e-6)


@pytest.mark.parametrize("batch_first", [False, True])
def test_opened_attention_computes_what_pytorch_does(batch_first):
    torch.manual_seed(0)
    layer = nn.TransformerDecoderLayer(16, 4, 8, batch_first=batch_first).eval()
    target, memory = (torch.randn((3, n, 16) if batch_first else (n, 3, 16)) for n in (5, 6))
    masks = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
        "memory_mask": (torch.rand(12, 5, 6) < 0.3) & (torch.arange(6) > 0),
        "memory_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4], [2]]),
    }
    expected = layer(target, memory, **masks)
    open_attention(layer)
    assert not isinstance(layer.multihead_attn, nn.MultiheadAttention)
    assert torch.allclose(layer(target, memory, **masks), expected, atol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (1, 2, 0), (5, 3, 2)])
def test_skipping_padding_changes_no_value(size, kernel, stride, padding):
    conv, x = nn.Conv2d(3, 4, kernel, stride, padding), torch.randn(2, 3, size, size)
    with skipping_padding(conv):
        found = conv(x)
    torch.testing.assert_close(found, conv(x))


def test_stored_weights_keep_ties_and_refuse_a_stranger_or_damage(tmp_path):
    model, path = nn.Sequential(nn.Embedding(40, 20), nn.Linear(20, 40)), tmp_path / "weights"
    model[1].weight = model[0].weight
    model[0].weight.data[torch.rand(40, 20) < 0.9] = 0
    secateur.save(model, path)
    loaded = secateur.load(model, path)
    assert loaded[0].weight is loaded[1].weight and torch.equal(loaded[0].weight, model[0].weight)
    with pytest.raises(secateur.InputError, match="another architecture"):
        secateur.load(nn.Linear(2, 2), path)
    stored = path.read_bytes()
    path.write_bytes(stored.replace(rb"\"format\":2", rb"\"format\":9"))
    with pytest.raises(secateur.SecateurError, match="format 9"):
        secateur.load(model, path)
    path.write_bytes(stored[:-9])
    with pytest.raises(secateur.SecateurError, match="damaged"):
        secateur.load(model, path)
