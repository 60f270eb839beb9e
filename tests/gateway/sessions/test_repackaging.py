"""Any repackaging of any history continues its stream, and any real edit forks. These run on the matcher alone."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.apis.chat import ChatCompletions
from gateway.apis.reader import BodyReader
from gateway.sessions.matching import find_match
from gateway.sessions.replay import in_call_order
from recorder.messages import Call, Message
from recorder.terms import FinishReason
from recorder.tree import Tree
from recorder.turn import Context, RequestMark, Turn, pack_ids, pack_logprobs
from tests.support.rig import assistant, user

STOP = "</code>"
TOOLS = [{"type": "function", "function": {"name": name}} for name in "abc"]
WORDS = st.lists(st.sampled_from(["ab", "é日", "x = 1", "\n", "\n    ", " ", "(so)", "<b>"]), max_size=5).map("".join)
TEXT = WORDS.map("Word {} end".format)
CHANGES = [(" ", " new "), ("Word", "W0rd"), ("Word ", ""), (" end", ""), ("Think", "Thnk"), ("x = 1", "x = 2")]
STEPS = st.lists(
    st.fixed_dictionaries(
        {
            "reasoning": st.just("") | WORDS.map("Think {} so".format),
            "text": st.just("") | TEXT,
            "calls": st.integers(0, 3),
            "is_cut": st.booleans(),
            "answers": st.lists(TEXT, min_size=3, max_size=3),
        }
    ),
    min_size=1,
    max_size=4,
)


def sampled(number, step):
    calls = tuple(Call(f"call_{number}_{index}f", "a", "{}") for index in range(step["calls"]))
    return Message("assistant", step["text"], step["reasoning"], calls)


def is_cut(step):
    return step["is_cut"] and step["text"] and not step["calls"]


def pieces_of(random, text):
    cuts = sorted(random.randrange(len(text) + 1) for _ in range(random.randrange(3)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def as_users(random, texts):
    """A harness may join messages on one turn and not on the next, but it has one way of joining the same two."""
    separator = ["", " ", "\n", "\n\n"][len(texts[1]) % 4]
    if random.random() < 0.5:
        return [user(text) for text in texts]
    if separator == "\n":
        return [user([{"type": "text", "text": text} for text in texts])]
    return [user(separator.join(texts))]


def repackaged(random, number, step, edit=None):
    """A step's reply and what follows it, as some harness might replay them, with the `edit` if one is named."""
    reply = sampled(number, step)
    words = {"reasoning": reply.reasoning, "text": reply.text, "answer": step["answers"][0]}
    if edit in words:
        old, new = random.choice([change for change in CHANGES if change[0] in words[edit]])
        words[edit] = words[edit].replace(old, new, 1)
    reasoning, text = words["reasoning"], words["text"]
    punctuation = random.choice(["_", "", "-", f"own{random.randrange(3)}"])
    ids = [call.id.replace("_", punctuation) for call in reply.calls]
    calls = [{"id": each, "function": {"name": "a", "arguments": "{ }"}} for each in ids]
    if edit == "call":
        ids[-1] += "9"
        calls[-1] = {"id": ids[-1], "function": {"name": "a", "arguments": '{"more": 1}'}}
    answers = [words["answer"], *step["answers"][1:]]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip(ids, answers, strict=False)]

    place = random.choice(["field", "tags", "plain", *(["nowhere"] * (edit != "reasoning"))])
    if not text and (calls or reasoning) and random.random() < 0.5 and edit != "reasoning":
        text = random.choice(["(empty)", "[no content]", "...", " "])
    texts = pieces_of(random, text) if reply.text else [text]
    if reasoning and place == "tags":
        tag = random.choice(["think", "thinking", "reasoning", "seed:think", "scratchpad"])
        texts.insert(0, f"<{tag}>\n{reasoning}\n</{tag}>\n\n")
    elif reasoning and place == "plain" and (reply.text or edit != "reasoning") and text == words["text"]:
        texts.insert(0, reasoning + random.choice(["\n\n", " "]))
    elif place == "plain":
        place = "field"
    if is_cut(step) and random.random() < 0.5:
        texts[-1] += STOP

    packaging = random.choice(["whole", "parts", "messages"])
    if packaging == "messages" and reply.text:
        messages = [assistant(piece) for piece in texts if piece.strip()]
    elif packaging == "parts":
        messages = [assistant([{"type": "text", "text": piece} for piece in texts])]
    else:
        messages = [assistant("".join(texts))]
    if place == "field":
        messages[0][random.choice(["reasoning", "reasoning_content"])] = reasoning
    if not calls:
        return messages + as_users(random, answers[:2])

    layout = random.choice(["together", "apart", "interleaved"])
    if layout == "interleaved":
        for call, result in zip(calls, results, strict=True):
            messages += [assistant(random.choice([None, "(empty)"])) | {"tool_calls": [call]}, result]
        return messages
    if layout == "apart":
        messages.append(assistant(None))
    messages[-1]["tool_calls"] = calls
    random.shuffle(results)
    return messages + results


def request_for(random, steps, edits=None):
    messages = as_users(random, ["The task.", "Its details."])
    for number, step in enumerate(steps):
        messages += repackaged(random, number, step, (edits or {}).get(number))
    body = {"messages": messages, "tools": random.sample(TOOLS, len(TOOLS))}
    return ChatCompletions(json.dumps(body).encode(), BodyReader()).request


def record(tree, request, match, step):
    number = len(tree)
    replayed = match.new if match.parent else in_call_order(match.conversation)
    turn = Turn(
        id=str(number),
        parent=match.parent and match.parent.id,
        origin=None,
        request=RequestMark(str(number), ""),
        context=Context(str(number), pack_ids([]), replayed, () if match.parent else request.tools),
        start=0,
        token_ids=pack_ids([1]),
        logprobs=pack_logprobs([0]),
        versions=(),
        finish_reason=FinishReason.STOP,
        stop_string=STOP if is_cut(step) else None,
        reply=sampled(number, step),
        provenance={},
        created_at=0,
    )
    tree.add(turn)


def play(random, steps):
    """Each request packages the whole history anew."""
    tree, match = Tree(), None
    for number in range(len(steps) + 1):
        request = request_for(random, steps[:number])
        match = find_match(tree, request, random.choice([match, None]))
        assert len(match.path) == number
        assert all(message.role != "assistant" for message in match.new)
        if match.parent and match.parent.reply.calls:
            assert [result.call_id for result in match.new] == [call.id for call in match.parent.reply.calls]
        record(tree, request, match, steps[min(number, len(steps) - 1)])
    return tree


@pytest.mark.slow
@settings(max_examples=200)
@given(STEPS, st.randoms(use_true_random=True))
def test_random_repackagings_of_a_random_history_are_one_stream(steps, random):
    assert len(play(random, steps).leaves()) == 1


def test_a_piece_of_a_reply_that_looks_like_filler_counts_beside_real_filler():
    step = {"reasoning": "", "text": "Word (so) end", "calls": 2, "is_cut": False}
    tree = play(Random(0), [step | {"answers": ["a"] * 3}])
    messages = [*as_users(Random(0), ["The task.", "Its details."]), *map(assistant, ["Word ", "(", "so) end"])]
    for call in sampled(0, step).calls:
        messages.append(
            assistant("(empty)") | {"tool_calls": [{"id": call.id, "function": {"name": "a", "arguments": "{}"}}]}
        )
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "a"})
    request = ChatCompletions(json.dumps({"messages": messages, "tools": TOOLS}).encode(), BodyReader()).request
    assert find_match(tree, request).path


@pytest.mark.slow
@settings(max_examples=200)
@given(STEPS, st.randoms(use_true_random=True))
def test_a_random_real_edit_forks_where_it_was_made_however_it_is_packaged(steps, random):
    tree = play(random, steps)
    at = random.randrange(len(steps))
    possible = {"answer": True, "text": steps[at]["text"], "reasoning": steps[at]["reasoning"]}
    edit = random.choice([name for name, value in (possible | {"call": steps[at]["calls"]}).items() if value])
    request = request_for(random, [*steps, steps[-1]], {at: edit})
    assert len(find_match(tree, request).path) == (at + 1 if edit == "answer" else at)

    ignoring = find_match(tree, request, ignores_edits=True)
    assert len(ignoring.path) == (len(tree) if edit == "answer" else at)
