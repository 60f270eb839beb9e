"""A reader that remembers the last body gives what one that doesn't would."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.apis import reader
from gateway.apis.messages import Messages
from gateway.apis.reader import BodyReader
from gateway.apis.responses import Responses
from gateway.errors import InvalidRequest
from gateway.server.model_routes import APIS
from tests.fuzz.targets import BODIES

BREAKAGE = [b"", b",", b" ", b"]", b'],"stream":false,"x":[0', b",1", b',{"role":"user","content":"\xff"}', b"\x0c,{}"]


def outcome(name, body, its_reader):
    try:
        return APIS["/chat/completions" if name == "chat" else f"/{name}"](body, its_reader).request
    except InvalidRequest as error:
        return str(error)


@pytest.mark.slow
@given(data=st.data(), name=st.sampled_from(list(BODIES)), indent=st.sampled_from([None, 1]))
def test_a_body_is_read_the_same_whatever_body_came_before(data, name, indent):
    history, remembering = "input" if name == "responses" else "messages", BodyReader()
    items, sent = st.sampled_from(BODIES[name][history]), []
    for _ in range(5):
        del sent[len(sent) - data.draw(st.sampled_from([0, 0, 1, 2])) :]
        sent += data.draw(st.lists(items, max_size=4))
        fields = {"copy": sent[:1], history: sent, "temperature": data.draw(st.sampled_from([1, 1, 1, 0]))}
        body = json.dumps(fields, indent=indent).encode()
        at = body.rindex(b"]")
        body = body[:at] + data.draw(st.just(b"") | st.sampled_from(BREAKAGE)) + body[at:]
        assert outcome(name, body, remembering) == outcome(name, body, BodyReader())


@pytest.mark.parametrize("name", BODIES)
def test_a_body_that_only_adds_items_is_not_decoded_again(name, monkeypatch):
    history, remembering = "input" if name == "responses" else "messages", BodyReader()
    short, long = (json.dumps(BODIES[name] | {history: BODIES[name][history][:n]}).encode() for n in (2, 9))
    outcome(name, short, remembering)
    expected = outcome(name, long, BodyReader())
    monkeypatch.delattr(reader, "_decode")
    assert outcome(name, long, remembering) == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_a_cache_marker_that_moves_costs_one_whole_decoding_and_no_more(indent, monkeypatch):
    def body(count):
        messages = [{"role": ("user", "assistant")[n % 2], "content": f"{n}, and more"} for n in range(count)]
        messages[-1]["content"] = [{"type": "text", "text": messages[-1]["content"], "cache_control": {}}]
        return json.dumps({"messages": messages, "max_tokens": 9}, indent=indent).encode()

    remembering = BodyReader()
    expected = {count: outcome("messages", body(count), BodyReader()) for count in (9, 11, 13)}
    for count in (5, 7):
        outcome("messages", body(count), remembering)
    monkeypatch.delattr(reader, "_decode")
    assert {count: outcome("messages", body(count), remembering) for count in expected} == expected


@pytest.mark.parametrize("text", ["Hi.", "Hi. " * 200])
def test_items_added_to_an_earlier_copy_of_the_history_are_not_taken_for_messages(text):
    message, remembering = {"role": "user", "content": text}, BodyReader()
    for copy in ([message], [message, message]):
        body = json.dumps({"copy": copy, "messages": [message]}).encode()
        assert len(outcome("chat", body, remembering).messages) == 1


@pytest.mark.parametrize("broken", [b"\x85", rb"\ud800"])
@pytest.mark.parametrize(
    ("api", "history"),
    [
        (Responses, {"type": "computer_call", "call_id": "c", "action": {"text": "HERE"}}),
        (Responses, {"type": "shell_call", "call_id": "c", "action": {"commands": ["HERE"]}}),
        (Responses, {"type": "apply_patch_call", "call_id": "c", "operation": {"diff": "HERE"}}),
        (Messages, {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "input": {"text": "HERE"}}]}),
        (Messages, {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "HERE"}}]}),
    ],
)
def test_a_broken_character_is_mended_also_where_json_is_kept_undecoded(api, history, broken):
    body = json.dumps({"input" if api is Responses else "messages": [history, {"role": "user", "content": "Go on."}]})
    message = api(body.encode().replace(b"HERE", b"a" + broken), BodyReader()).request.messages[0]
    assert "a\ufffd" in (message.calls[0].arguments if message.calls else message.text)
