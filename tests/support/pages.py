"""Reading the viewer's pages without a browser."""

import html
import re
from contextlib import asynccontextmanager

import httpx

from tokentape.viewer import running_viewer


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


@asynccontextmanager
async def viewer(store):
    """A client of the viewer on a store or an archive, as `tokentape view` serves it."""
    async with (
        running_viewer(store, "127.0.0.1", 0, None) as url,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        yield http
