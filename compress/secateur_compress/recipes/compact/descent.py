"""Gradient descent on a compact ranker, compiled by Numba.

A child is so small that PyTorch spends most of a step on calls and copies. These loops do the same arithmetic
several times faster, and hold no lock, so two trials can run at once. Activations have a row for each unit
and a column for each example, which lets every inner loop run along the batch.
"""

from typing import NamedTuple

import numpy as np

from secateur_core.compiling import compiled

_F = np.float32
_MOMENTUM, _MEMORY = 0.9, 0.99


class Model(NamedTuple):
    table: np.ndarray
    rounded: np.ndarray
    """The table as it will be stored, which is what the layers see. The gradient passes straight through."""
    grid: np.ndarray
    """Three rows: each column's step, and its lowest and highest value."""
    padding: np.ndarray
    """True for the rows of the table that stay zero."""
    field_of_slot: np.ndarray
    dense: np.ndarray
    """Each layer's weights and then its biases, and at the end the squares' curves and slopes."""
    widths: np.ndarray
    """Of the inputs and of each layer. The sums to be squared are further units of the first layer."""
    squares: int


class Moments(NamedTuple):
    """Adam's for the dense weights, and RMSProp's for whole rows of the table."""

    first: np.ndarray
    second: np.ndarray
    rows: np.ndarray
    """For each row, its second moment and the weight that this has gathered."""


class Examples(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray
    """Probabilities at the temperature."""
    weights: np.ndarray
    temperature: float
    batch: int


@compiled
def _layer(model: Model, flat: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray, int]:
    """A layer's weights and biases within `flat`, and the row of the activations at which its units begin."""
    start = first = units = 0
    for each in range(index + 1):
        start += units * (model.widths[each - 1] + 1)
        first += units
        units = model.widths[each + 1] + (model.squares if each == 0 else 0)
    end = start + units * model.widths[index]
    return flat[start:end].reshape(units, model.widths[index]), flat[end : end + units], first


@compiled
def _gather(model: Model, ids: np.ndarray, inputs: np.ndarray) -> None:
    rounded, dimension = model.rounded, np.uint64(model.table.shape[1])
    inputs[:] = 0
    for example in range(len(ids)):
        for slot, field in enumerate(model.field_of_slot):
            row, start = np.uint64(ids[example, slot]), np.uint64(field) * dimension
            for column in range(dimension):
                inputs[example, start + column] += rounded[row, column]


@compiled
def _forward(model: Model, inputs: np.ndarray, values: np.ndarray) -> None:
    """The last row of `values` becomes the logits."""
    layers, before = len(model.widths) - 1, 0
    for index in range(layers):
        weight, bias, first = _layer(model, model.dense, index)
        sums = values[first : first + len(bias)]
        if index:
            np.dot(weight, values[before : before + model.widths[index]], sums)
        else:
            np.dot(weight, inputs.T, sums)
        for unit in range(len(bias)):
            floor = _F(0) if index < layers - 1 and unit < model.widths[index + 1] else _F(-1e30)
            row, shift = sums[unit], bias[unit]
            for example in range(len(row)):
                row[example] = max(row[example] + shift, floor)
        before = first
    logits, tail = values[-1], len(model.dense) - 2 * model.squares
    for square in range(model.squares):
        row, curve, slope = (
            values[model.widths[1] + square],
            model.dense[tail + square],
            model.dense[tail + model.squares + square],
        )
        for example in range(len(row)):
            logits[example] += (curve * row[example] + slope) * row[example]


@compiled
def _backward(
    model: Model, inputs: np.ndarray, values: np.ndarray, errors: np.ndarray, gradient: np.ndarray
) -> None:
    """From the last row of `errors`, fill in its other rows and the dense weights' gradient."""
    layers, final, tail = len(model.widths) - 1, errors[-1], len(model.dense) - 2 * model.squares
    for square in range(model.squares):
        row, passed = values[model.widths[1] + square], errors[model.widths[1] + square]
        curve, slope = model.dense[tail + square], model.dense[tail + model.squares + square]
        of_curve = of_slope = _F(0)
        for example in range(len(row)):
            of_slope += final[example] * row[example]
            of_curve += final[example] * row[example] * row[example]
            passed[example] = final[example] * (_F(2) * curve * row[example] + slope)
        gradient[tail + square], gradient[tail + model.squares + square] = of_curve, of_slope
    for index in range(layers - 1, -1, -1):
        of_weight, of_bias, first = _layer(model, gradient, index)
        own = errors[first : first + len(of_bias)]
        for unit in range(len(of_bias)):
            rectified = index < layers - 1 and unit < model.widths[index + 1]
            row, outputs, total = own[unit], values[first + unit], _F(0)
            for example in range(len(row)):
                row[example] = _F(0) if rectified and outputs[example] <= 0 else row[example]
                total += row[example]
            of_bias[unit] = total
        if index:
            before = _layer(model, gradient, index - 1)[2]
            np.dot(own, values[before : before + model.widths[index]].T, of_weight)
            np.dot(_layer(model, model.dense, index)[0].T, own, errors[before : before + model.widths[index]])
        else:
            np.dot(own, inputs, of_weight)


@compiled
def _move_dense(dense: np.ndarray, moments: Moments, gradient: np.ndarray, rate: float, step: int) -> None:
    first, second = moments.first, moments.second
    corrected = _F(rate * np.sqrt(1 - _MEMORY ** (step + 1)) / (1 - _MOMENTUM ** (step + 1)))
    for index in range(len(dense)):
        # The tiny terms keep a dead unit's moments from becoming denormal, which is very slow.
        first[index] += _F(1 - _MOMENTUM) * (gradient[index] + _F(1e-20) - first[index])
        second[index] += _F(1 - _MEMORY) * (gradient[index] * gradient[index] + _F(1e-18) - second[index])
        dense[index] -= corrected * first[index] / np.sqrt(second[index])


@compiled
def _sum_by_row(
    model: Model,
    ids: np.ndarray,
    of_inputs: np.ndarray,
    places: np.ndarray,
    used: np.ndarray,
    sums: np.ndarray,
) -> int:
    """List the distinct rows of a batch in `used`, with their gradients in `sums`, and count them."""
    dimension, count = np.uint64(model.table.shape[1]), 0
    for example in range(len(ids)):
        for slot, field in enumerate(model.field_of_slot):
            row, start = np.uint64(ids[example, slot]), np.uint64(field) * dimension
            if places[row] < 0:
                places[row], used[count] = count, row
                count += 1
            place = np.uint64(places[row])
            for column in range(dimension):
                sums[place, column] += of_inputs[example, start + column]
    for index in range(count):
        places[used[index]] = -1
    return count


@compiled
def _move_rows(model: Model, moments: np.ndarray, used: np.ndarray, sums: np.ndarray, rate: float) -> None:
    table, rounded, grid, dimension = model.table, model.rounded, model.grid, model.table.shape[1]
    for place in range(len(used)):
        row, square = np.uint64(used[place]), _F(0)
        for column in range(dimension):
            square += sums[place, column] * sums[place, column]
        moments[row, 0] += _F(1 - _MEMORY) * (square / _F(dimension) - moments[row, 0])
        moments[row, 1] += _F(1 - _MEMORY) * (_F(1) - moments[row, 1])
        pace = (
            _F(0)
            if model.padding[row]
            else _F(rate) * np.sqrt(moments[row, 1] / (moments[row, 0] + _F(1e-20)))
        )
        for column in range(dimension):
            value = min(
                max(table[row, column] - pace * sums[place, column], grid[1, column]), grid[2, column]
            )
            table[row, column], rounded[row, column] = (
                value,
                np.rint(value / grid[0, column]) * grid[0, column],
            )
            sums[place, column] = 0


@compiled
def descend(
    model: Model, moments: Moments, examples: Examples, starts: np.ndarray, rates: np.ndarray, done: int
) -> None:
    """Take a step on the batch at each of `starts`. `rates` has the dense and the table's rate for each."""
    batch, first_layer = examples.batch, _layer(model, model.dense, 0)[0]
    inputs, of_inputs = np.empty((batch, model.widths[0]), _F), np.empty((batch, model.widths[0]), _F)
    values = np.empty((model.widths[1:].sum() + model.squares, batch), _F)
    errors, gradient = np.empty_like(values), np.empty_like(model.dense)
    places, used = (
        np.full(len(model.table), -1, np.int32),
        np.empty(batch * len(model.field_of_slot), np.int32),
    )
    sums = np.zeros((len(used), model.table.shape[1]), _F)
    for step, start in enumerate(starts):
        ids = examples.ids[start : start + batch]
        _gather(model, ids, inputs)
        _forward(model, inputs, values)
        for example in range(batch):
            cooled = min(max(values[-1, example] / _F(examples.temperature), _F(-30)), _F(30))
            excess = _F(1) / (_F(1) + np.exp(-cooled)) - examples.targets[start + example]
            errors[-1, example] = examples.weights[start + example] * excess / _F(batch)
        _backward(model, inputs, values, errors, gradient)
        if rates[step, 1] > 0:
            np.dot(errors[: len(first_layer)].T, first_layer, of_inputs)
            count = _sum_by_row(model, ids, of_inputs, places, used, sums)
            _move_rows(model, moments.rows, used[:count], sums, rates[step, 1])
        _move_dense(model.dense, moments, gradient, rates[step, 0], done + step)
