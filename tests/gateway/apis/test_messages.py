import anthropic
import pytest

from tests.support.clients import Messages
from tests.support.rig import assistant, call, user

HELLO = [user("Hello.")]


def text(words):
    return {"type": "text", "text": words}


async def test_count_tokens_gives_the_length_of_the_very_prompt_and_records_nothing(rig, agent):
    client = Messages(agent, stream=False).tell("Look.")
    rig.engine.say(call())
    for _ in range(2):
        counted = await agent.anthropic.messages.count_tokens(**client.request())
        assert counted.input_tokens == (await client.ask()).usage[0]
        client.answer("ok")
    assert len((await agent.trajectory())["turns"]) == 2
    await rig.check()


async def test_system_messages_are_read_in_either_place_without_the_billing_line(rig, agent):
    system = [text("x-anthropic-billing-header: cc_version=1"), text("Rules.")]
    await agent.post("/messages?beta=true", system=system, messages=[*HELLO, {"role": "system", "content": "More."}])
    assert rig.engine.prompt_text() == (
        "<|im_start|>system\nRules.<|im_end|>\n<|im_start|>user\nHello.<|im_end|>\n"
        "<|im_start|>system\nMore.<|im_end|>\n<|im_start|>assistant\n"
    )


async def test_a_reply_names_the_stop_sequence_that_ended_it(rig, agent):
    rig.engine.say("one two three")
    reply = await agent.anthropic.messages.create(model="m", messages=HELLO, max_tokens=9, stop_sequences=[" two"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one", "stop_sequence", " two")


async def test_the_sessions_base_url_works_as_it_is_and_hosted_tools_are_passed_over(rig, agent):
    client = rig.closing(anthropic.AsyncAnthropic(base_url=agent.url, api_key=agent.key))
    search = {"type": "web_search_20250305", "name": "web_search"}
    await client.messages.create(model="policy", messages=HELLO, max_tokens=9, tools=[search])
    assert await agent.counters() == {"tool_passed_over": 1}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await client.with_options(api_key="wrong").messages.create(model="policy", messages=HELLO, max_tokens=9)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": [user([{"type": "image", "source": {}}])]}, "can't see images, and message 1 (user) has one"),
        ({"messages": [user([{"type": "tool_result", "content": "x"}])]}, "tool_use_id"),
        ({"messages": [*HELLO, assistant([{"type": "tool_use", "id": "a", "name": "f"}])]}, "with no calls"),
        ({"messages": HELLO, "temperature": 1.5}, "$.temperature"),
        ({"messages": HELLO, "tools": [{"name": "f"}], "tool_choice": {"type": "any"}}, "grammars"),
    ],
)
async def test_a_bad_messages_request_is_a_400_that_names_the_cause(agent, body, cause):
    response = await agent.post("/messages", **body)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert cause in response.json()["error"]["message"]


async def test_a_thread_goes_on_from_the_reply_that_it_names(rig, agent):
    first = await agent.post("/messages", system="Rules.", messages=HELLO, thread={"type": "create"})
    thread = {"type": "continue", "previous_message_id": first.json()["id"]}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    await agent.post("/messages", system="Rules.", messages=[user("More."), effort], thread=thread)
    assert rig.engine.prompt_text().endswith(
        "Done.<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
