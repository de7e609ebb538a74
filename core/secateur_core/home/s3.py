"""Connecting to an S3-compatible store, with the credentials that the environment names and no others."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Literal

from obstore.store import S3Store

from secateur_core.errors import InputError

Manner = Literal["quick", "once", "bulk"]
"""`once` is never retried: had a lost answer been a yes, the retry of a conditional write would be a no."""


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
            raise InputError(f"The home {url} needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to be set.")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return Bucket(url, endpoint, key_id, secret)


@cache
def connect(bucket: Bucket, manner: Manner) -> S3Store:
    """The client reads the region, a session token and the endpoint from the usual `AWS_*` variables."""
    patience = timedelta(seconds=60 if manner == "bulk" else 4)
    return S3Store.from_url(
        bucket.url,
        access_key_id=bucket.key_id,
        secret_access_key=bucket.secret,
        disable_bulk_delete=True,
        client_options={
            "allow_http": (bucket.endpoint or "").startswith("http://"),
            "connect_timeout": timedelta(seconds=2),
            # A server may drop a connection on which it has refused a write, and `once` cannot try another.
            "pool_max_idle_per_host": "0" if manner == "once" else "16",
            "read_timeout": patience,
            "timeout": timedelta(hours=1),
        },
        retry_config={"max_retries": 0 if manner == "once" else 2, "retry_timeout": patience},
    )
