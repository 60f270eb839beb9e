"""Pages from templates. Everything is escaped, and a page may run or load nothing but our own files."""

import json
from datetime import datetime
from typing import Any

import jinja2
from fastapi.responses import HTMLResponse, Response

from recorder.images import media_type
from tokentape.figures import shown, telling_apart
from tokentape.viewer.reading import why_no_advantage

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
}
# An image is named by its digest, so an open page that refreshes itself needn't fetch it again.
_IMAGE_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tokentape.viewer"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"notice": None, "telling_apart": telling_apart, "why_no_advantage": why_no_advantage}
_TEMPLATES.filters["json"] = lambda value: json.dumps(value, indent=1, ensure_ascii=False)  # Escaped like any text.
_TEMPLATES.filters["figure"] = lambda value, name="": shown(name, value)
_TEMPLATES.filters["moment"] = lambda seconds: f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def page(name: str, status: int = 200, /, **facts: Any) -> HTMLResponse:
    """Render the template `<name>.html` as a response, with `facts` as its variables."""
    return HTMLResponse(_TEMPLATES.get_template(f"{name}.html").render(facts), status, _HEADERS)


def image_file(file: bytes) -> Response:
    """A stored image as a response."""
    return Response(file, headers=_IMAGE_HEADERS, media_type=media_type(file))
