"""Costs of libraries that a program pays once, and that would otherwise be paid by each of hundreds of tests."""

import asyncio
import ssl
from functools import cache
from types import SimpleNamespace


def read_certificates_once(patch):
    """Each HTTP client parses the trusted certificates anew, though no test speaks TLS."""
    patch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))


def stop_servers_promptly(patch):
    """uvicorn looks for the order to stop every 0.1 s, and then sleeps as long again. Its other timers are kept."""
    hurried = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    patch.setattr("uvicorn.server.asyncio", SimpleNamespace(**hurried))
