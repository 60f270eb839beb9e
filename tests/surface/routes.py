"""Describes the routes of `tokentape serve` from outside: by its OpenAPI document, and by calling what that omits."""

import json
import os
import re
import subprocess

import httpx

from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import gateway_process
from tests.support.rig import user

SERVERS = {"gateway": (), "front": ("--workers", 2)}
CHAT = {"model": "policy", "messages": [user("Hello.")], "max_tokens": 20}
MODEL_ROUTES = {
    "POST /chat/completions": CHAT,
    "POST /responses": {"model": "policy", "input": "Hello."},
    "POST /messages": CHAT,
    "POST /messages/count_tokens": CHAT,
    "GET /models": None,
}
PAGES = ("/", "/ui", "/ui/groups", "/ui/group?name=g", "/ui/sessions/s")
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


async def describe(checkout, server, scratch):
    """Run the code in `checkout` as one of the `SERVERS`, with its store in `scratch`."""
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine:
        flags = ("--model", tiny_folder(), "--engine", engine.url, *SERVERS[server])
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        async with (
            gateway_process(scratch, *flags, cwd=checkout, env=environment, start=subprocess.Popen) as (url, _),
            httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http,
        ):
            document = (await http.get("/openapi.json")).json()
            return describe_document(document) | await _call_the_rest(http)


def describe_document(document):
    surface = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {re.sub(r'{.*?}', '{id}', path)}"
            surface |= _operation(route, operation, document.get("components", {}).get("schemas", {}))
    return surface


def _operation(route, operation, schemas):
    status = min(operation["responses"])
    surface = {route: [f"status {status}"]}
    for parameter in operation.get("parameters", ()):
        if parameter["in"] != "path":
            subject = f"{route} > {parameter['in']} {parameter['name']}"
            surface |= _input(subject, parameter["schema"], schemas, parameter["required"])
    if body := operation.get("requestBody"):
        surface |= _input(f"{route} > body", _json_schema(body), schemas, body.get("required", False))
    return surface | _output(f"{route} > answer", _json_schema(operation["responses"][status]), schemas)


def _json_schema(message):
    return message.get("content", {}).get("application/json", {}).get("schema", {})


def _alternatives(schema, schemas):
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    if "anyOf" not in schema:
        yield schema
    for alternative in schema.get("anyOf", ()):
        yield from _alternatives(alternative, schemas)


def _input(subject, schema, schemas, is_required):
    facts = ["required"] if is_required else []
    surface = {subject: facts}
    if "default" in schema and not isinstance(schema["default"], dict):  # An object's fields have their own.
        facts.append(f"default {json.dumps(schema['default'])}")
    for alternative in _alternatives(schema, schemas):
        values = [alternative["const"]] if "const" in alternative else alternative.get("enum", ())
        facts += [f"accepts {json.dumps(value)}" for value in values] or [alternative.get("type", "anything")]
        if "items" in alternative:
            surface |= _input(f"{subject} > each", alternative["items"], schemas, False)
        for name, field in alternative.get("properties", {}).items():
            surface |= _input(f"{subject} > {name}", field, schemas, name in alternative.get("required", ()))
    return surface


def _output(subject, schema, schemas):
    surface = {}
    for alternative in _alternatives(schema, schemas):
        if alternative.get("type", "null") != "null":
            surface.setdefault(subject, []).append(alternative["type"])
        if "items" in alternative:
            surface |= _output(f"{subject} > each", alternative["items"], schemas)
        for name, field in alternative.get("properties", {}).items():
            surface |= _output(f"{subject} > {name}", field, schemas)
    return surface


async def _call_the_rest(http):
    surface = {}
    session = (await http.post("/sessions", json={"id": "s", "group": "g"})).json()
    key = {"Authorization": f"Bearer {session['api_key']}"}
    for route, body in MODEL_ROUTES.items():
        method, path = route.split()
        answer = await http.request(method, session["base_url"] + path, json=body, headers=key)
        surface |= _answer(f"{method} base_url{path}", answer)
        for shown, prefix in {"base_url/v1": f"{session['base_url']}/v1", "/v1": "/v1"}.items():
            answer = await http.request(method, prefix + path, json=body, headers=key)
            if answer.is_success:  # A front serves no turns.
                surface[f"{method} {shown}{path}"] = [f"status {answer.status_code}"]
    surface |= _answer("POST /sessions/s/finish", await http.post("/sessions/s/finish", json={"reward": 1}))
    surface |= _answer("GET /sessions/s", await http.get("/sessions/s"))
    surface |= _answer("GET /sessions/unknown", await http.get("/sessions/unknown"))
    for page in PAGES:
        surface[f"GET {page}"] = [f"status {(await http.get(page)).status_code}"]
    return surface


def _answer(route, response):
    surface = {route: [f"status {response.status_code}"]}

    def add(subject, value):
        facts = surface.setdefault(subject, [])
        if value is not None and JSON_TYPES[type(value)] not in facts:
            facts.append(JSON_TYPES[type(value)])
        if isinstance(value, dict):
            for name, field in value.items():
                add(f"{subject} > {name}", field)
        if isinstance(value, list):
            for item in value:
                add(f"{subject} > each", item)

    add(f"{route} > answer", response.json())
    return surface
