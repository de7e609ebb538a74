"""What a model's outputs mean, and the losses that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from secateur_compress.parents.module.batches import Rows
from secateur_compress.parents.module.task import OutputKind
from secateur_compress.parents.module.wrappers import EPSILON
from secateur_core.errors import InputError

IGNORED = -100
"""PyTorch's mark for a position that has no label."""
TEMPERATURE = 2.0


@dataclass(frozen=True)
class Objective:
    kind: Literal["classes", "binary", "values"]
    probabilities: bool = False
    class_axis: int = -1
    own_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def logits(self, output: Tensor) -> Tensor:
        """With the classes on the last axis."""
        output = output.float()
        if self.kind == "classes":
            return (output.clamp(min=EPSILON).log() if self.probabilities else output).movedim(
                self.class_axis, -1
            )
        return output.logit(EPSILON) if self.probabilities else output

    def labels(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.kind != "classes":
            return target.reshape(logits.shape).float()
        if target.numel() == logits.numel():
            return target.float().movedim(self.class_axis, -1).argmax(-1)
        return target.reshape(logits.shape[:-1]).long()

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        if self.own_loss:
            return self.own_loss(output.float(), rows.target)
        logits = self.logits(output)
        labels = self.labels(logits, rows.target)
        counted = labels != IGNORED if self.kind == "classes" else torch.ones_like(labels)
        if self.kind == "classes":
            losses = functional.cross_entropy(
                logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED, reduction="none"
            )
        elif self.kind == "values":
            losses = functional.mse_loss(logits, labels, reduction="none")
        else:
            losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        shares = counted.reshape(len(rows), -1) * (1.0 if rows.weight is None else rows.weight[:, None])
        return (losses.reshape(len(rows), -1) * shares).sum() / shares.sum().clamp(min=EPSILON)

    def divergence(self, output: Tensor, parent: Tensor, temperature: float = 1.0) -> Tensor:
        """The rise in loss to expect if the parent's outputs were the truth."""
        mine, theirs = self.logits(output), self.logits(parent)
        if self.kind == "values":
            return functional.mse_loss(mine, theirs)
        if self.kind == "binary":
            mine, theirs = (torch.stack([each, torch.zeros_like(each)], -1) for each in (mine, theirs))
        mine, theirs = ((each / temperature).log_softmax(-1) for each in (mine, theirs))
        return (theirs.exp() * (theirs - mine)).sum(-1).mean() * temperature**2


def infer_objective(
    output: Tensor, target: Tensor, stated: OutputKind | None, own_loss: Callable[..., Tensor] | None
) -> Objective:
    """Read the kind of problem from the parent's outputs on the validation rows, and their targets."""
    if not output.isfinite().all():
        raise InputError("The model's outputs on the validation rows are not all finite.")
    within_one = bool(output.min() >= 0 and output.max() <= 1)
    whole = bool((target == target.long()).all())

    def classes(axis: int) -> Objective:
        sums_to_one = within_one and bool((output.sum(axis) - 1).abs().max() < 1e-3)
        return Objective("classes", stated == "probabilities" if stated else sums_to_one, axis, own_loss)

    if stated != "values" and whole and output.numel() == target.numel():
        if ((target == 0) | (target == 1)).all():
            one_hot = target.ndim == 2 and target.shape[1] > 1 and bool((target.sum(1) == 1).all())
            probabilities = stated == "probabilities" if stated else within_one
            return classes(-1) if one_hot else Objective("binary", probabilities, own_loss=own_loss)
    elif stated != "values" and whole and output.ndim > 1:
        for axis in (-1, 1):
            labelled = target[target != IGNORED]
            if output.select(axis, 0).squeeze().shape == target.squeeze().shape:
                if labelled.min() >= 0 and labelled.max() < output.shape[axis]:
                    return classes(axis)
                if not own_loss:
                    raise InputError(
                        f"The model has {output.shape[axis]} classes, and the targets run from "
                        f"{labelled.min():g} to {labelled.max():g}. Number them from 0."
                    )
    if output.numel() != target.numel() and not own_loss:
        raise InputError(
            f"Outputs of shape {tuple(output.shape)} do not fit targets of shape {tuple(target.shape)}. "
            "Give the task a `loss` function."
        )
    return Objective("values", own_loss=own_loss)
