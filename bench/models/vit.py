"""A small vision transformer, exactly as Hugging Face's `transformers` builds it."""

import torch
from torch import nn


def untrained() -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    config = ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=8,
        intermediate_size=512,
        num_labels=10,
    )
    return ViTForImageClassification(config)
