"""Every route, with what answers it and what the OpenAPI document says about it."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from secateur_service import catalogue, inference_protocol, page, tensors, wire
from secateur_service.dispatch import Dispatcher
from secateur_service.engine import Engine, answer
from secateur_service.limits import Refusal
from secateur_service.openapi import API_VERSION, Operation, document
from secateur_service.replies import Headers, Reply, json_reply
from secateur_service.scoring import Job


@dataclass
class Worker:
    engine: Engine
    dispatcher: Dispatcher
    draining: bool = False


class Call(NamedTuple):
    worker: Worker
    headers: Headers
    body: bytes
    model: str | None = None
    version: str | None = None
    file: str | None = None


Handler = Callable[[Call], Awaitable[Reply]]

OPERATIONS: list[Operation] = []
_FIXED: dict[str, tuple[str, Handler, dict[str, str]]] = {}
_PATTERNS: list[tuple[re.Pattern[str], str, Handler]] = []


def _route(method: str, *paths: str, takes: Any = None, gives: Any = None) -> Callable[[Handler], Handler]:
    """A handler's docstring is its summary. One without a docstring stays out of the document."""

    def register(handler: Handler) -> Handler:
        for path in paths:
            if handler.__doc__:
                OPERATIONS.append(Operation(method, path, handler.__doc__, takes, gives))
            if "{" in path:
                _PATTERNS.append((re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path)), method, handler))
            else:
                _FIXED[path] = method, handler, {}
        return handler

    return register


def find(path: str) -> tuple[str, Handler, dict[str, str]]:
    """A path's method and handler, and the values in it."""
    path = path.removesuffix("/") or "/"
    if (found := _FIXED.get(path)) is not None:
        return found
    for pattern, method, handler in _PATTERNS:
        if match := pattern.fullmatch(path):
            return method, handler, match.groupdict()
    raise Refusal(404, "There is no such route. /docs.json lists them.")


class Live(Struct):
    live: bool


class Ready(Struct):
    ready: bool


class ModelReady(Struct):
    name: str
    ready: bool


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


def _render(job: Job) -> Reply:
    return json_reply(answer(job))


@_route("POST", "/v1/predict", takes=wire.Predict, gives=wire.Answer)
def predict(call: Call) -> Awaitable[Reply]:
    """Score whole rows"""
    return call.worker.dispatcher.serve(call.worker.engine.admit_predict, call.body, _render)


@_route("POST", "/v1/rank", takes=wire.Rank, gives=wire.Answer)
def rank(call: Call) -> Awaitable[Reply]:
    """Score and order candidates that share a context"""
    return call.worker.dispatcher.serve(call.worker.engine.admit_rank, call.body, _render)


@_route("POST", "/v1/feedback", takes=wire.Feedback, gives=wire.Receipt)
async def feedback(call: Call) -> Reply:
    """Say which rows of a request were shown and clicked"""
    return json_reply(await call.worker.dispatcher.read(call.worker.engine.feedback, call.body))


@_route("GET", "/v1/models", gives=catalogue.Catalogue)
async def models(call: Call) -> Reply:
    """Every model's columns, with example requests"""
    described = map(catalogue.describe, call.worker.engine.deployments.values())
    return json_reply(catalogue.Catalogue(list(described)))


@_route("GET", "/v1/models/{model}", gives=catalogue.ModelDescription)
async def model(call: Call) -> Reply:
    """A model's columns, with example requests"""
    return json_reply(catalogue.describe(call.worker.engine.deployment(call.model)))


_MODEL = "/v2/models/{model}", "/v2/models/{model}/versions/{version}"


@_route(
    "POST", *(f"{path}/infer" for path in _MODEL), takes=tensors.InferRequest, gives=tensors.InferResponse
)
def infer(call: Call) -> Awaitable[Reply]:
    """Run a model on tensors"""
    inference = inference_protocol.Inference(call.worker.engine, call.headers, call.model, call.version)
    return call.worker.dispatcher.serve(inference.admit, call.body, inference.render)


@_route("GET", *_MODEL, gives=inference_protocol.ModelMetadata)
async def model_metadata(call: Call) -> Reply:
    """A model's inputs and outputs"""
    return json_reply(
        inference_protocol.model_metadata(call.worker.engine.deployment(call.model), call.version)
    )


@_route("GET", *(f"{path}/ready" for path in _MODEL), gives=ModelReady)
async def model_ready(call: Call) -> Reply:
    """Whether a model is being served"""
    deployment = call.worker.engine.deployment(call.model)
    inference_protocol.served_version(deployment, call.version)
    return json_reply(ModelReady(deployment.name, True))


@_route("GET", "/v2", gives=ServerMetadata)
async def server_metadata(call: Call) -> Reply:
    """The server's name and extensions"""
    return json_reply(ServerMetadata("secateur", API_VERSION, ["binary_tensor_data"]))


@_route("GET", "/livez", "/v2/health/live", gives=Live)
async def live(call: Call) -> Reply:
    """Whether this worker is running"""
    return json_reply(Live(True))


@_route("GET", "/readyz", "/v2/health/ready", gives=Ready)
async def ready(call: Call) -> Reply:
    """Whether this worker can score"""
    # Not a refusal: a probe that fails while a worker starts or stops is no error.
    if call.worker.draining:
        return json_reply(wire.Error("This worker is stopping."), 503)
    if not call.worker.engine.deployments:
        return json_reply(wire.Error("No model is being served yet."), 503)
    return json_reply(Ready(True))


@_route("GET", "/metrics")
async def metrics(call: Call) -> Reply:
    """Prometheus metrics, summed over the workers"""
    call.worker.engine.flush_tallies()
    text = await asyncio.to_thread(call.worker.engine.metrics.exposition)
    return Reply(text, 200, ((b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode()),))


@_route("GET", "/docs.json")
async def openapi(call: Call) -> Reply:
    engine = call.worker.engine
    shown = engine.deployments.get(engine.name) or next(iter(engine.deployments.values()), None)
    return json_reply(document(OPERATIONS, catalogue.describe(shown) if shown else None))


@_route("GET", "/", "/static/{file}")
async def docs_page(call: Call) -> Reply:
    return await asyncio.to_thread(page.asset, call.file)
