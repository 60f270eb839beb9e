"""Reads sampled text as the message that is recorded, and counts the calls that went wrong."""

import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.request import Request
from gateway.sessions.open_session import OpenSession
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Parser
from gateway.templates.unoffered import has_foreign_call, has_stray_call
from recorder.messages import Message
from recorder.terms import Event, Reason


@dataclass(frozen=True, slots=True)
class ParsedReply:
    """A reply as a message, with the kind of bad call that it holds, if any."""

    message: Message
    flaw: Reason | None


def parse_reply(model: ChatModel, session: OpenSession, parser: Parser, text: str, request: Request) -> ParsedReply:
    """The reasoning, answer and calls in `text`. Each call gets an id that is never issued again."""
    schemas = request.schemas
    parser.feed(text)
    parsed = parser.finish()

    flaw = None
    for call in parsed.calls:
        if call.name not in schemas:
            session.count(Event.UNKNOWN_TOOL)
            flaw = Reason.UNKNOWN_TOOL
    malformed = parsed.malformed_calls
    if has_foreign_call(model.family, parsed, schemas):
        session.count(Event.FOREIGN_CALL)
        flaw = Reason.MALFORMED_CALL
    elif not malformed and has_stray_call(parsed, schemas):
        malformed = 1
    if malformed:
        session.count(Event.MALFORMED_CALL, malformed)
        flaw = Reason.MALFORMED_CALL

    calls = []
    for call in parsed.calls[: request.most_calls]:
        calls.append(replace(call, id=f"call_{secrets.token_hex(12)}", form=request.tool_forms.get(call.name)))
    return ParsedReply(Message("assistant", parsed.text, parsed.reasoning, tuple(calls)), flaw)


def count_missing_call(session: OpenSession, asked: Request, reply: Message) -> None:
    """Count a reply that calls none of the tools which the harness meant to force, when no grammar made it."""
    if asked.tool_choice != "required" or session.options.forced_tools != "auto":
        return
    if asked.schemas.keys().isdisjoint(call.name for call in reply.calls):
        session.count(Event.FORCED_TOOL_NOT_CALLED)
