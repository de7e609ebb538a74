"""The page for trying the API: the Swagger UI that BentoML ships, without BentoML's page and its tracker."""

from importlib.resources import files

from secateur_service.limits import Refusal
from secateur_service.replies import Reply

_PAGE = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Secateur API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="static/swagger-ui.css">
<div id="api"></div>
<script src="static/swagger-ui-bundle.js"></script>
<script src="static/start.js"></script>
</html>
"""
_START = b'SwaggerUIBundle({url: "docs.json", dom_id: "#api", validatorUrl: null, tryItOutEnabled: true});'
_POLICY = (
    b"default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
)
_SWAGGER = {"swagger-ui.css": b"text/css", "swagger-ui-bundle.js": b"text/javascript"}


def asset(file: str | None) -> Reply:
    """A file under /static, or the page itself for None."""
    if file is None:
        body, kind = _PAGE, b"text/html"
    elif file == "start.js":
        body, kind = _START, b"text/javascript"
    elif file in _SWAGGER:
        body, kind = (
            (files("bentoml") / "_internal/server/static_content" / file).read_bytes(),
            _SWAGGER[file],
        )
    else:
        raise Refusal(404, "There is no such file.")
    return Reply(
        body, 200, ((b"content-type", kind + b"; charset=utf-8"), (b"content-security-policy", _POLICY))
    )
