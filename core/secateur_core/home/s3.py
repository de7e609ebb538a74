"""Connecting to an S3-compatible store, with the credentials that the environment names and no others."""

import math
import os
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache

from obstore.store import S3Store

from secateur_core.errors import InputError

_LEAST_PATIENCE, _SLOWEST_BYTES_A_SECOND, _MOST_IN_FLIGHT = 4, 20_000, 20 * 2**20


@dataclass(frozen=True)
class Bucket:
    url: str
    endpoint: str | None
    key_id: str
    secret: str = field(repr=False)

    @staticmethod
    def from_environment(url: str) -> "Bucket":
        key_id, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
        # Without keys the client would go and ask the cloud's metadata address for some.
        if not key_id or not secret:
            raise InputError(f"{url} needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to be set.")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return Bucket(url, endpoint, key_id, secret)


def connect(bucket: Bucket, size: int = 0) -> S3Store:
    """A client that waits long enough for the answer to an upload of `size` bytes on a slow line."""
    seconds = max(min(size, _MOST_IN_FLIGHT) / _SLOWEST_BYTES_A_SECOND, _LEAST_PATIENCE)
    return _client(bucket, 4 ** math.ceil(math.log(seconds, 4)))


@cache
def _client(bucket: Bucket, seconds: int) -> S3Store:
    """The client reads the region, a session token and the endpoint from the usual `AWS_*` variables."""
    return S3Store.from_url(
        bucket.url,
        access_key_id=bucket.key_id,
        secret_access_key=bucket.secret,
        disable_bulk_delete=True,
        client_options={
            "allow_http": (bucket.endpoint or "").startswith("http://"),
            "connect_timeout": timedelta(seconds=2),
            "read_timeout": timedelta(seconds=seconds),
            "timeout": timedelta(hours=1),
        },
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=2 * seconds)},
    )
