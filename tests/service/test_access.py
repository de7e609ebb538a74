import base64

import pytest

from secateur_service.access import check_access
from secateur_service.limits import Refusal

BASIC = {b"authorization": b"Basic " + base64.b64encode(b"anyone:secret")}


@pytest.mark.parametrize(
    ("token", "peer", "request_line", "headers", "status"),
    [
        (None, "127.0.0.1", "POST /v1/feedback", {}, 200),
        (None, "::ffff:127.0.0.1", "POST /v1/feedback", {b"origin": b"http://localhost:3000"}, 200),
        (None, "192.0.2.1", "POST /v1/feedback", {}, 403),
        (None, "192.0.2.1", "GET /metrics", {}, 403),
        (None, None, "GET /v2", {}, 403),
        (None, "127.0.0.1", "POST /v1/feedback", {b"x-forwarded-for": b"127.0.0.1"}, 403),
        (None, "127.0.0.1", "POST /v1/feedback", {b"origin": b"https://example.org"}, 403),
        (None, "127.0.0.1", "POST /v1/feedback", {b"origin": b"http://[\xff"}, 403),
        (b"secret", "127.0.0.1", "POST /v1/feedback", {}, 401),
        (b"secret", "192.0.2.1", "POST /v1/feedback", {b"authorization": b"bearer secret"}, 200),
        (b"secret", "192.0.2.1", "POST /v1/feedback", {b"authorization": b"Bearer secre"}, 401),
        (b"secret", "192.0.2.1", "GET /readyz", {}, 200),
        (b"secret", "192.0.2.1", "GET /docs.json", {}, 401),
        (b"secret", "192.0.2.1", "GET /docs.json", BASIC, 200),
        (b"secret", "192.0.2.1", "POST /v1/feedback", BASIC, 401),
    ],
)
def test_who_is_served(token, peer, request_line, headers, status):
    try:
        check_access(token, peer, *request_line.split(), headers)
    except Refusal as refusal:
        assert refusal.status == status
    else:
        assert status == 200


@pytest.mark.parametrize(
    "host", [b"localhost:3000", b"127.0.0.1:3000", b"[::1]:3000", b"a.localhost", b"myhost", b""]
)
def test_this_machines_own_names_may_read(host):
    assert check_access(None, "127.0.0.1", "GET", "/v1/models", {b"host": host}) is None


@pytest.mark.parametrize("host", [b"site.example:3000", b"127.0.0.1.example", b"localhost.example."])
def test_another_sites_name_for_loopback_reads_only_the_probes(host):
    check_access(None, "127.0.0.1", "GET", "/readyz", {b"host": host})
    with pytest.raises(Refusal, match="localhost"):
        check_access(None, "127.0.0.1", "GET", "/v1/models", {b"host": host})
