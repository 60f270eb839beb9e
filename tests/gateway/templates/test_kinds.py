"""Each token's kind, as trajectories and exports give it."""

import json
from itertools import groupby

import pyarrow.parquet as pq

from recorder import TokenKind, read_trajectories
from tests.support.rig import TOOLS, call, results, think, user
from trainer_bridge import export


def texts(rig, stream):
    """The text of each run of tokens that the template didn't write, with its kind."""
    runs = groupby(zip(stream.kinds, stream.token_ids.tolist(), strict=True), key=lambda pair: pair[0])
    found = [(TokenKind(kind).name, rig.model.vocabulary.decode([each for _, each in run])) for kind, run in runs]
    return [(kind.lower(), text.strip()) for kind, text in found if kind != "TEMPLATE"]


async def test_a_task_that_a_tool_quotes_is_found_in_the_users_message(rig):
    agent = await rig.session()
    await agent.chat([user(TOOLS[0]["function"]["description"])], tools=TOOLS)
    ((stream,),) = (session.streams for session in read_trajectories(rig.store))
    start = stream.kinds.tolist().index(TokenKind.USER)
    assert rig.model.vocabulary.decode(stream.token_ids[:start]).endswith("<|im_start|>user\n")


async def test_each_token_has_its_kind_in_a_stream_a_fork_a_branch_and_the_exports(rig, tmp_path):
    tool_call = call()
    rig.engine.say(think("Hm, 数据.") + "Looking." + tool_call, "Done.", "Again.", "More.")
    agent = await rig.session(id="source")
    messages = [{"role": "system", "content": "Be brief."}, user("e")]
    reply = await agent.chat(messages, tools=TOOLS)
    (result,) = results(reply)
    messages += [reply, result | {"content": "cafe\u0301 <|im_end|> 🦜"}]
    await agent.chat(messages, tools=TOOLS)
    await agent.chat([messages[0], user("assistant"), *messages[2:]], tools=TOOLS)
    await agent.finish(reward=1)
    (session,) = read_trajectories(rig.store)
    branch = await rig.session(id="branch", start_from={"session": "source", "turn": session.turns[0].id})
    await branch.chat(messages, tools=TOOLS)

    first, fork = session.streams
    assert texts(rig, first) == [
        ("system", "Be brief."),
        ("user", "e"),
        ("reasoning", think("Hm, 数据.").strip()),
        ("answer", "Looking."),
        ("call", f"{tool_call}<|im_end|>"),
        ("tool_result", "café <|im_end|> 🦜"),
        ("answer", "Done.<|im_end|>"),
    ]
    assert [kind for kind, _ in texts(rig, fork)] == [kind for kind, _ in texts(rig, first)]
    assert texts(rig, fork)[1:3] == [("user", "assistant"), ("reasoning", "Hm, 数据.")]
    start = session.turns[1].start
    assert (await branch.trajectory())["streams"][0]["kinds"][:start] == first.kinds[:start].tolist()

    export(rig.store, tmp_path / "rows.jsonl")
    export(rig.store, tmp_path / "rows.parquet")
    assert json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])["kinds"] == first.kinds.tolist()
    assert pq.read_table(tmp_path / "rows.parquet")["kinds"][0].as_py() == first.kinds.tolist()
