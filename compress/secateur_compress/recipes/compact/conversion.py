"""A parent in the compact form at full size, which is where every cut starts."""

import torch
from torch import Tensor

from secateur_compress.learning.network import Affine, Network
from secateur_compress.parents.built_in.models import DLRM, DeepFM, Parent
from secateur_compress.recipes.compact.form import Compact

MOST_SQUARES = 64
# A regression's time grows with the cube of its inputs.
_MOST_REGRESSED = 1024


def gradients(network: Network, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and their gradients with respect to each slot's vector."""
    with torch.enable_grad():
        slots = network.table(ids).detach().requires_grad_()
        logits = network.eval().calibrated(slots)
        return logits.detach(), torch.autograd.grad(logits.sum(), slots)[0]


@torch.no_grad()
def exact_form(parent: DeepFM) -> Compact:
    """Σ over pairs ⟨a, b⟩ = ½‖Σ a‖² − ½ Σ ‖a‖², and the last term is a constant for each row of the table."""
    fields, dimension = len(parent.shape.widths), parent.shape.dimension
    table = parent.table.weight.clone()
    table[:, -1] -= 0.5 * table[:, :-1].square().sum(1)
    first, *rest = parent.mlp.folded()
    widened = torch.nn.functional.pad(first.weight.reshape(fields, dimension, -1), (0, 0, 0, 1)).flatten(0, 1)
    sums = Affine(torch.eye(dimension + 1).repeat(fields, 1), torch.zeros(dimension + 1))
    is_last = torch.eye(dimension + 1)[-1]
    compact = Compact.assemble(
        parent.shape, table, [Affine(widened, first.bias), *rest], (sums, 0.5 * (1 - is_last), is_last)
    )
    compact.calibration.copy_(parent.calibration)
    return compact


@torch.no_grad()
def full_form(parent: Parent, ids: Tensor) -> Compact:
    """Keep the MLP, and fit squares to the rest: cross layers, dot products or the factorisation machine."""
    slots = parent.table(ids)
    table = parent.table.weight
    first, *rest = parent.mlp.folded()
    if isinstance(parent, DeepFM):
        exact = exact_form(parent)
        table, first = exact.table.weight, Affine.of(exact.layers[0])
    inputs = parent.pool(table[ids]).flatten(1)
    if isinstance(parent, DLRM):
        first = Affine.fit(inputs, first(parent.mlp_inputs(slots)))
    scale, shift = parent.calibration
    layers = [first, *rest[:-1], Affine(rest[-1].weight * scale, rest[-1].bias * scale + shift)]
    mlp_logits, mlp_gradients = gradients(Compact.assemble(parent.shape, table, layers, None), ids)
    logits, whole_gradients = gradients(parent, ids)
    if isinstance(parent, DeepFM):
        whole_gradients = gradients(exact, ids)[1]

    first_slots = torch.tensor([0, *parent.shape.widths[:-1]]).cumsum(0)
    slopes = (whole_gradients - mlp_gradients)[:, first_slots].flatten(1)
    directions, residual = _curved_directions(inputs, slopes), (logits - mlp_logits)[:, None]
    if inputs.shape[1] > _MOST_REGRESSED:
        straight = slopes.mean(0)[:, None]
    else:
        curved = (inputs - inputs.mean(0)) @ directions
        straight = Affine.fit(torch.cat([inputs, curved.square()], 1), residual).weight[: inputs.shape[1]]
    weight = torch.cat([straight, directions], 1)
    weight = weight / (inputs @ weight).std(0).clamp(min=1e-6)
    projection = Affine(weight, -inputs.mean(0) @ weight)
    sums = projection(inputs)
    fit = Affine.fit(torch.cat([sums.square(), sums], 1), residual)
    layers[-1] = Affine(layers[-1].weight, layers[-1].bias + fit.bias)
    curve, slope = fit.weight[:, 0].chunk(2)
    return Compact.assemble(parent.shape, table, layers, (projection, curve, slope))


def _curved_directions(inputs: Tensor, slopes: Tensor) -> Tensor:
    """The directions in which a function bends most. Its gradient, regressed on its input, is its Hessian."""
    kept = (inputs.var(0) * slopes.var(0)).argsort(descending=True)[:_MOST_REGRESSED].sort().values
    hessian = Affine.fit(inputs[:, kept], slopes[:, kept]).weight
    root, inverse_root = matrix_roots(torch.atleast_2d(inputs[:, kept].T.cov()))
    bends, axes = torch.linalg.eigh(root @ (hessian + hessian.T) @ root)
    found = inverse_root @ axes[:, bends.abs().argsort(descending=True)[: MOST_SQUARES - 1]]
    return found.new_zeros(inputs.shape[1], found.shape[1]).index_copy_(0, kept, found)


def matrix_roots(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The square root and its inverse, with a floor for the directions in which nothing varies."""
    variances, axes = torch.linalg.eigh(covariance.double())
    spreads = (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12).sqrt()
    return ((axes * spreads) @ axes.T).float(), ((axes / spreads) @ axes.T).float()
