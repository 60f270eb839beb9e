import pytest

from gateway.backends.evidence import is_looping
from gateway.options import LoopGuard
from tests.support.rig import user

HELLO = [user("Hello.")]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ([7] * 12, True),
        ([7] * 11, False),
        ([1, 2, 3, 4] * 4, True),
        ([1, 2, 3, 4, 5] * 9, False),
        ([7] * 12 + [8], False),
    ],
)
def test_a_loop_is_a_short_ngram_many_times_over(ending, expected):
    assert is_looping([*range(50, 90), *ending], LoopGuard(longest_ngram=4, repeats=4, min_tokens=12)) is expected


async def test_a_looping_reply_is_stopped_trained_and_the_policys_own(rig):
    agent = await rig.session(loop_guard={})
    rig.engine.then("Well" + " again and" * 5000)
    choice = (await agent.post(messages=HELLO)).json()["choices"][0]
    assert (choice["finish_reason"], len(rig.engine.log[0].ids)) == ("length", 256)
    finished = await agent.finish(reward=0)
    assert (finished["outcome"], finished["reason"]) == ("truncated", "loop")
    assert (await agent.trajectory())["turns"][0]["finish_reason"] == "loop"
    await rig.check()


async def test_a_long_reply_that_does_not_loop_comes_through_whole(rig):
    agent = await rig.session(loop_guard={})
    token_ids = [*range(1000, 1600), *rig.engine.vocabulary.encode("<|im_end|>").tolist()]
    for start in range(0, len(token_ids), 256):
        rig.engine.then(token_ids[start:])
    assert (await agent.chat(HELLO))["content"] == rig.engine.vocabulary.decode(token_ids[:-1])
    trajectory = await agent.trajectory()
    assert (len(trajectory["streams"][0]["versions"]), trajectory["counters"]) == (1, {})
    await rig.check()
