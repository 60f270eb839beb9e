"""Costs of libraries that a program pays once, and that would otherwise be paid by each of hundreds of tests."""

import asyncio
import ssl
from functools import cache
from types import SimpleNamespace


def read_certificates_once(patch):
    """Each HTTP client parses the trusted certificates anew, though no test speaks TLS."""
    patch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))


def build_validators_once(patch):
    """FastAPI builds a validator for each parameter and answer of each route, anew at each start of a gateway."""
    from fastapi.utils import create_model_field
    from pydantic.fields import FieldInfo

    if not hasattr(FieldInfo, "asdict"):  # As under make test-lowest.
        return
    built = {}

    def create_or_reuse(name, type_, field_info=None, **others):
        if field_info is None:
            key = name, type_, repr(others)
        else:  # Here `type_` may hold objects that are new each time. The field has the same facts as values.
            key = name, field_info.annotation, type(field_info), repr((field_info.asdict(), others))
        if key not in built:
            built[key] = create_model_field(name, type_, field_info=field_info, **others)
        return built[key]

    patch.setattr("fastapi.dependencies.utils.create_model_field", create_or_reuse)
    patch.setattr("fastapi.routing.create_model_field", create_or_reuse)


def stop_servers_promptly(patch):
    """uvicorn looks for the order to stop every 0.1 s, and then sleeps as long again. Its other timers are kept."""
    hurried = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    patch.setattr("uvicorn.server.asyncio", SimpleNamespace(**hurried))
