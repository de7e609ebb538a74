"""The JSON bodies of /v1. The OpenAPI document is generated from these types."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from secateur_core.errors import InputError
from secateur_service.limits import MAX_NAME_LENGTH, Refusal

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Body = TypeVar("Body")


class Routed(Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    unit: Annotated[
        Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] | int | float | None,
        Meta(description="A user or a device. It picks the arm."),
    ] = None
    request_id: Annotated[
        Name | None, Meta(description="Your own id, unique to this request. A retry counts once.")
    ] = None
    model: Annotated[Name | None, Meta(description="One of the home's models.")] = None


class Predict(Routed):
    """Whole rows. Each has all of the model's columns; other keys are neither read nor kept."""

    rows: Annotated[list[dict[str, Any]], Meta(min_length=1)]


class Rank(Routed):
    """Candidates, by column. Each of the model's columns is in `context` or in `items`."""

    items: Annotated[dict[str, list[Any]], Meta(description="Lists of equal length.", min_length=1)]
    context: Annotated[dict[str, Any], Meta(description="Values that every candidate shares.")] = {}
    top_k: Annotated[Index | None, Meta(description="How many indexes `order` has at most.")] = None


class Feedback(Struct, forbid_unknown_fields=True, gc=False):
    """Indexes of rows in the request. A clicked row counts as shown."""

    request_id: Name
    shown: list[Index] = []
    clicked: list[Index] = []
    model: Annotated[Name | None, Meta(description="Needed if the request had `model` and `request_id`.")] = (
        None
    )


class Answer(Struct, omit_defaults=True, gc=False):
    request_id: str
    version: str
    scores: Annotated[list[float], Meta(description="The click probability of each row, in their order.")]
    order: Annotated[list[int] | None, Meta(description="From /v1/rank: indexes, the best first.")] = None
    refresh: Annotated[int, Meta(description="The refresh whose weights gave the scores, if any did.")] = 0


class Receipt(Struct, gc=False):
    """The feedback is in the journal."""

    request_id: str


class Error(Struct):
    error: str


def parse(decode: Callable[[Any], Body], body: bytes | memoryview) -> Body:
    try:
        return decode(body)
    except msgspec.ValidationError as error:
        raise InputError(f"{str(error)[:300]}.") from None
    except RecursionError:
        raise InputError("The body is nested too deeply.") from None
    except ValueError as error:
        raise Refusal(
            400, f"The body is not JSON: {str(error).removeprefix('JSON is malformed: ')}."
        ) from None
