"""What /v1/models says about a model: its columns, and requests that it accepts."""

import math
from typing import Any

from msgspec import Struct

from secateur_core.features.schema import ColumnKind
from secateur_service.deployment import Deployment
from secateur_service.inference_protocol import PortMetadata, model_metadata
from secateur_service.loaded import Ranker


class ColumnDescription(Struct, omit_defaults=True):
    name: str
    kind: ColumnKind
    width: int = 1
    """The length of a vector."""


class ModelDescription(Struct):
    name: str
    revision: int
    shares: dict[str, float]
    columns: list[ColumnDescription]
    """Empty for a model that takes tensors."""
    examples: dict[str, Any]
    """A body for each path that the model answers on."""


class Catalogue(Struct):
    models: list[ModelDescription]


_LARGEST_EXAMPLE = 4096


def describe(deployment: Deployment) -> ModelDescription:
    name, rollout = deployment.name, deployment.rollout
    columns = [
        ColumnDescription(column.name, column.kind, column.width) for column in deployment.reader.columns
    ]
    return ModelDescription(name, rollout.revision, rollout.shares, columns, _examples(deployment))


def _examples(deployment: Deployment) -> dict[str, Any]:
    infer, ports = f"/v2/models/{deployment.name}/infer", model_metadata(deployment).inputs
    if not isinstance(deployment.incumbent, Ranker):
        shapes = [[abs(size) for size in port.shape] for port in ports]
        if sum(map(math.prod, shapes)) > _LARGEST_EXAMPLE:
            return {}
        zeros = ([False if port.datatype == "BOOL" else 0] for port in ports)
        data = [zero * math.prod(shape) for zero, shape in zip(zeros, shapes, strict=True)]
        return {infer: _infer_body(ports, shapes, data)}
    blank = dict.fromkeys(port.name for port in ports)
    rows = [blank | row for row in deployment.incumbent.schema.example_rows(2)]
    items = {name: [row[name] for row in rows] for name in blank}
    shared = list(blank)[: len(blank) // 2]
    head = {"model": deployment.name, "unit": "u17"}
    ranked = {
        "context": {name: items[name][0] for name in shared},
        "items": {name: values for name, values in items.items() if name not in shared},
    }
    return {
        "/v1/predict": head | {"rows": rows[:1]},
        "/v1/rank": head | ranked | {"top_k": 1},
        infer: _infer_body(ports, [[len(rows), *port.shape[1:]] for port in ports], list(items.values())),
    }


def _infer_body(ports: list[PortMetadata], shapes: list[list[int]], data: list[Any]) -> dict[str, Any]:
    return {
        "inputs": [
            {"name": port.name, "datatype": port.datatype, "shape": shape, "data": values}
            for port, shape, values in zip(ports, shapes, data, strict=True)
        ]
    }
