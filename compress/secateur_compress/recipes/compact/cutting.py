"""Cuts on a compact ranker. Each one refits what follows it, so that recovery starts close to the goal."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from secateur_compress.learning.network import Affine, Layout, Network
from secateur_compress.recipes.compact.form import Compact


def gradients(network: Network, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and their gradients with respect to each slot's vector."""
    with torch.enable_grad():
        slots = network.table(ids).detach().requires_grad_()
        logits = network.eval().calibrated(slots)
        return logits.detach(), torch.autograd.grad(logits.sum(), slots)[0]


def matrix_roots(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The square root and its inverse, with a floor for the directions in which nothing varies."""
    variances, axes = torch.linalg.eigh(covariance.double())
    spreads = (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12).sqrt()
    return ((axes * spreads) @ axes.T).float(), ((axes / spreads) @ axes.T).float()


def _with_inputs(
    compact: Compact, table: Tensor, read: Callable[[Affine], Affine], **changes: object
) -> Compact:
    """Replace the table, and pass both layers that read it through `read`."""
    first, *rest = map(Affine.of, compact.layers)
    squares = (
        (read(Affine.of(compact.projection)), compact.curve, compact.slope) if compact.shape.squares else None
    )
    return Compact.assemble(replace(compact.shape, **changes), table, [read(first), *rest], squares)  # type: ignore[arg-type]


def field_curvatures(compact: Network, layout: Layout, ids: Tensor) -> Tensor:
    """For each field, the G such that moving its vector by d costs about ½ dᵀGd in log loss."""
    logits, slopes = gradients(compact, ids)
    slopes = slopes * (logits.sigmoid() * (-logits).sigmoid()).sqrt()[:, None, None]
    first_slots = torch.searchsorted(layout.field_of_slot, torch.arange(len(compact.shape.widths)))
    slopes = slopes[:, first_slots].transpose(0, 1)
    return slopes.mT @ slopes / len(ids)


@torch.no_grad()
def logits_without_fields(compact: Compact, layout: Layout, ids: Tensor) -> Tensor:
    """A row for each field: the logits with its vectors at their mean, to first order."""
    logits, slopes = gradients(compact, ids)
    slots = compact.table(ids)
    moves = (slopes * (slots.mean(0) - slots)).sum(2).T
    return logits.repeat(len(compact.shape.widths), 1).index_add_(0, layout.field_of_slot, moves)


@torch.no_grad()
def rotate(compact: Compact, layout: Layout, ids: Tensor) -> Compact:
    """The same function, with each field's columns whitened and in order of importance."""
    table = compact.table.weight.clone()
    means, returns = [], []
    for field, curvature in enumerate(field_curvatures(compact, layout, ids)):
        rows, used = layout.field_of_row == field, ids[:, layout.field_of_slot == field].flatten()
        vectors = table[used[~torch.isin(used, layout.padding_rows)]]
        # A list is a sum whose padding must stay zero, so it is not centred.
        mean = torch.zeros(table.shape[1]) if rows[layout.padding_rows].any() else vectors.mean(0)
        root, inverse_root = matrix_roots((vectors - mean).T @ (vectors - mean) / max(len(vectors), 1))
        axes = torch.linalg.eigh(root @ curvature @ root)[1].flip(1)
        table[rows] = (table[rows] - mean) @ inverse_root @ axes
        means.append(mean)
        returns.append(axes.T @ root)

    def read(layer: Affine) -> Affine:
        weight = torch.stack(returns) @ layer.weight.reshape(len(means), table.shape[1], -1)
        return Affine(weight.flatten(0, 1), layer.bias + torch.cat(means) @ layer.weight)

    return _with_inputs(compact, table, read)


@torch.no_grad()
def cut_inputs(compact: Compact, ids: Tensor, fields: Tensor, table: Tensor, bits: int) -> Compact:
    """Keep the fields marked in `fields`, whose rows are now `table`, and as many columns as that has."""
    kept = (fields[:, None] & (torch.arange(compact.shape.dimension) < table.shape[1])).flatten()
    removed_means = compact.inputs(compact.table(ids)).mean(0) * ~kept

    def read(layer: Affine) -> Affine:
        return Affine(layer.weight[kept], layer.bias + removed_means @ layer.weight)

    widths = tuple(width for width, keep in zip(compact.shape.widths, fields, strict=True) if keep)
    return _with_inputs(compact, table, read, widths=widths, bits=bits)


@torch.no_grad()
def cut_units(compact: Compact, ids: Tensor, hidden: Sequence[int], squares: int) -> Compact:
    """Narrow the hidden layers and the squares. A width of 0 removes any layer but the first."""
    if (tuple(hidden), squares) == (compact.shape.hidden, compact.shape.squares):
        return compact
    slots = compact.table(ids)
    inputs = compact.inputs(slots)
    old = [Affine.of(layer) for layer in compact.layers]
    layers, original, values, changed = [], inputs, inputs, False
    for layer, following, width in zip(old[:-1], old[1:], hidden, strict=True):
        sums = layer(original)
        original = sums.relu()
        if width:
            kept = _informative(original, following.weight, width)
            layers.append(Affine.fit(values, sums[:, kept]) if changed else layer.outputs(kept))
            values = layers[-1](values).relu()
        changed |= width < len(layer.bias)

    terms = [values]
    if squares:
        sums = compact.projection(inputs)
        kept = (sums.square() * compact.curve + sums * compact.slope).var(0).topk(squares).indices
        projection = Affine.of(compact.projection).outputs(kept)
        terms += [sums[:, kept].square(), sums[:, kept]]
    fit = Affine.fit(torch.cat(terms, 1), compact.logits(slots)[:, None])
    head, *quadratic = fit.weight.split([term.shape[1] for term in terms])
    return Compact.assemble(
        compact.shape,
        compact.table.weight,
        [*layers, Affine(head, fit.bias)],
        (projection, quadratic[0][:, 0], quadratic[1][:, 0]) if squares else None,
    )


def _informative(activations: Tensor, outgoing: Tensor, count: int) -> Tensor:
    """Pick units one at a time, each the one that explains most of what the next layer still lacks."""
    if count >= activations.shape[1]:
        return torch.arange(activations.shape[1])
    covariance = activations.T.cov()
    explained = covariance @ outgoing
    floor = 1e-4 * covariance.diag().mean() + 1e-12
    taken = torch.zeros(len(covariance), dtype=torch.bool)
    for _ in range(count):
        variances = covariance.diag().clamp(min=0) + floor
        unit = (explained.square().sum(1) / variances).masked_fill_(taken, -1).argmax()
        taken[unit] = True
        shares = covariance[unit] / variances[unit]
        explained.addr_(shares, explained[unit].clone(), alpha=-1)
        covariance.addr_(shares, covariance[unit].clone(), alpha=-1)
    return taken.nonzero()[:, 0]


@torch.no_grad()
def balance(compact: Compact, ids: Tensor) -> None:
    """Rescale each hidden unit to sums of unit variance, so that one learning rate suits them all.

    A unit that seldom fires has widely spread sums. Rescaling it in full would make its outgoing weights so
    large that one step throws the output about, and would do so again in each trial that follows.
    """
    largest = compact.logits(compact.table(ids)).std().clamp(min=1)
    values = compact.inputs(compact.table(ids))
    for index in range(len(compact.shape.hidden)):
        layer, following = compact.layers[index], compact.layers[index + 1]
        outgoing = following.get_parameter("weight").abs().amax(0)
        scales = layer(values).std(0).minimum(largest / outgoing).clamp(min=1e-3)
        layer.get_parameter("weight").div_(scales[:, None])
        layer.get_parameter("bias").div_(scales)
        following.get_parameter("weight").mul_(scales)
        values = layer(values).relu()
