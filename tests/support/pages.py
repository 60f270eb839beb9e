"""Reading the viewer's pages without a browser."""

import html
import re


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())
