"""Each shortcut gives what the long way does."""

from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.templates.inputs import TemplateInputs
from gateway.templates.vocabulary import Codec, FastCodec, fastest
from recorder.messages import Call, Message, Tool
from tests.support.models import chat_model, qwen3, qwen3_folder

PIECES = st.text() | st.sampled_from([" ", "\n", "\r\n", "'s", "<|im_end|>", "<think>", "e\u0301", "12"])


@pytest.mark.slow
@settings(max_examples=500)
@given(pieces=st.lists(PIECES, max_size=8), ids=st.lists(st.integers(0, 300) | st.integers(0, 151_935)))
def test_fastokens_agrees_with_tokenizers(pieces, ids):
    vocabulary, text = qwen3().vocabulary, "".join(pieces)
    plain = Codec(vocabulary.tokenizer)
    assert type(vocabulary.codec) is FastCodec
    for each in (text, vocabulary.guard_all(text)):
        assert vocabulary.encode(each).tolist() == plain.encode(each).tolist()
    assert vocabulary.decode(ids) == plain.decode(ids)


def test_a_fast_codec_that_disagrees_is_not_used(monkeypatch):
    monkeypatch.setattr(FastCodec, "__init__", Codec.__init__)
    monkeypatch.setattr(FastCodec, "decode", Codec.decode)
    monkeypatch.setattr(FastCodec, "encode", lambda self, text: Codec.encode(self, text.replace("\r", "")))
    assert type(fastest(qwen3().vocabulary.tokenizer, [])) is Codec


@pytest.mark.parametrize("reminder", ["", "{% if tools %}{{ tools[0].function.name }}{% endif %}"])
def test_tools_are_left_out_of_a_seam_only_if_it_does_not_show_them(tmp_path, reminder):
    (tmp_path / "own.jinja").write_text(qwen3().template.source + reminder)
    renderer, inputs = chat_model(qwen3_folder(), tmp_path / "own.jinja").renderer, TemplateInputs([Tool("search")])
    history = [Message("user", "Hi."), Message("assistant", calls=(Call("c", "search", "{}"),))]
    new = [Message("tool", "Found.", call_id="c")]
    short = renderer.for_seam(new, inputs)
    assert (short is inputs) == bool(reminder)
    assert renderer.seam(history, new, short, Counter()) == renderer.seam(history, new, inputs, Counter())


def step(number, result="Found.", name="search"):
    call = Call(f"call{number}", name, f'{{"n": {number}}}')
    return [Message("assistant", "", f"Try {number}.", (call,)), Message("tool", result, call_id=call.id)]


def drifts(renderer, conversation, inputs):
    *history, new = conversation
    return renderer.drifts(history, [new], renderer.seam(history, [new], inputs, Counter()), inputs)


ASK = Message("user", "Look.")
FIRST_CALL = "messages[1].tool_calls"

# What a template looks at in the history, and a conversation in which it finds that.
SEEN_IN_HISTORY = {
    "a switch": ("'/brief' in messages[0].content", [Message("user", "/brief"), *step(1), *step(2)]),
    "an earlier tag": ("messages[3] and '<stop>' in messages[2].content", [ASK, *step(1, "<stop>"), *step(2)]),
    "a new tag": ("messages[3] and '<stop>' in messages[-1].content", [ASK, *step(1), *step(2, "<stop>")]),
    "a blank result": ("messages[3] and not messages[2].content.strip()", [ASK, *step(1, " "), *step(2)]),
    "a name": (f"{FIRST_CALL} and {FIRST_CALL}[0].function.name == 'run'", [ASK, *step(1, name="run"), *step(2)]),
    "the length": ("messages | length > 5", [ASK, *step(1), ASK, *step(2)]),
    "an argument": ("messages[3] and brief", [ASK, *step(1), *step(2)]),
}


@pytest.mark.parametrize("case", SEEN_IN_HISTORY)
def test_a_turn_that_passed_the_drift_check_excuses_none_of_another_shape(tmp_path, case):
    condition, conversation = SEEN_IN_HISTORY[case]
    (tmp_path / "own.jinja").write_text(qwen3().template.source + f"{{% if {condition} %}}!{{% endif %}}")
    renderer = chat_model(qwen3_folder(), tmp_path / "own.jinja").renderer
    assert not drifts(renderer, [ASK, *step(1), *step(2)], TemplateInputs())
    inputs = TemplateInputs(arguments={"brief": True} if case == "an argument" else {})
    assert [drifts(renderer, conversation, inputs) for _ in range(2)] == [True, True]


def test_a_turn_that_differs_only_in_its_wording_is_rendered_once():
    model = qwen3()
    assert not drifts(model.renderer, [ASK, *step(1), *step(2)], TemplateInputs())
    with mock.patch.object(model.template, "render", wraps=model.template.render) as render:
        assert not drifts(model.renderer, [ASK, *step(3, "Lost."), *step(4, "Gone.")], TemplateInputs())
    assert render.call_count == 1
