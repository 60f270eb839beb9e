"""Search and tags, through Python and the command line, on a store and on its archive."""

import asyncio
import json
import random
import re
import shutil
from dataclasses import replace

import httpx
import psutil
import pytest

from recorder import TokentapeError, read_trajectories
from recorder.messages import Message
from recorder.store.writer import ShardWriter
from tests.support import planted
from tests.support.archives import add, delete, ship
from tests.support.engine import ScriptedEngine
from tests.support.models import tiny, tiny_folder
from tests.support.processes import gateway_process, tokentape, tokentape_in_process
from tests.support.records import turn
from tests.support.rig import TOOLS, call, results, think, until, user
from trainer_bridge import Selection, delete_tag, grpo_groups, prune, save_tag, search, tag_shares


def places(store, text, **how):
    return [(hit.session_id, hit.turn, hit.where) for hit in search(store, text, **how)]


async def test_each_part_of_a_session_is_found_once_at_its_turn_whether_it_is_open_or_aborted(rig):
    escaped = r'{"cmd": "cd x\ncat \/solution && echo \"é\""}'
    rig.engine.say(think("Let me peek.") + call(arguments=escaped), "It is 42.", "I saw nothing.")
    agent = await rig.session(id="s", task="maze-7", metadata={"sandbox": {"image": 'py "3.11"'}})
    reply = await agent.chat([user("Mend the Bug.")], tools=TOOLS)
    for result in ("answer=42", "denied"):  # The second is a fork, which reads the history again.
        await agent.chat([user("Mend the Bug."), reply, *results(reply, result)], tools=TOOLS)
    await agent.chat([user("Mend the Bug."), reply, *results(reply, "gone")], tools=[*TOOLS, OTHER_TOOL])

    def check(source):
        assert places(source, "cat /solution") == places(source, 'ECHO "É"') == [("s", 1, "called")]
        assert places(source, "mend the bug") == [("s", 1, "read")]
        assert places(source, "me pee") == [("s", 1, "wrote")]
        assert places(source, "42", within=["read", "wrote"]) == [("s", 2, "read")]
        assert places(source, "42", within="wrote") == [("s", 2, "wrote")]
        assert places(source, "cat /solution", within="read") == []
        assert places(source, "Looks for lines") == [("s", 4, "read")]
        assert places(source, 'py "3') == places(source, "aze-7") == [("s", None, "metadata")]
        assert places(source, r"^(tac|cat) \S*sol", regex=True) == [("s", 1, "called")]
        (hit,) = search(source, r"d\w+d$", regex=True)
        assert (hit.turn, hit.text[hit.start : hit.end]) == (3, "denied")

    check(rig.store)
    await agent.finish(outcome="aborted", reason="no sandbox")
    check(rig.store)
    assert places(rig.store, "no sandbox", only=Selection(outcome="aborted", version=1)) == [("s", None, "metadata")]
    assert places(rig.store, "no sandbox", only=Selection(task="other")) == []
    (rig.store / "search.db").unlink()
    check(rig.store)


OTHER_TOOL = {"type": "function", "function": {"name": "grep", "description": "Looks for lines."}}


def saying(text):
    return [replace(turn("t", None, [1], [2]), reply=Message("assistant", text))]


async def test_the_index_never_hides_what_reading_everything_would_find(tmp_path):
    chance, pieces = random.Random(0), [*'ab1 _/."*\n\0É日', "cat", "Cat ", "sol", "OR", "ς", "ß", "x" * 40]
    texts = {f"s{n}": "".join(chance.choices(pieces, k=30)) for n in range(40)}
    texts["many"] = " ".join(f"w{n}cat sol" for n in range(400))
    texts["patterns"] = "b1aacat txt\nsol Cat a ab1 "
    texts["spaces"] = "foo \u3000bar ßß Straße bé"
    writer = ShardWriter(tmp_path)
    for name, text in texts.items():
        await add(writer, name, saying(text))
    await writer.close()

    def found(text, **how):
        return {hit.session_id for hit in search(tmp_path, text, within="wrote", **how)}

    for _ in range(80):
        text = chance.choice(list(texts.values()))
        start = chance.randrange(len(text))
        part = text[start : start + chance.choice([1, 2, 4, 8, 20])]
        assert found(part.upper()) == {name for name, text in texts.items() if part.casefold() in text.casefold()}
    assert found("oo \u3000bar") == found("STRASSE") == found(r"b\C", regex=True) & {"spaces"} == {"spaces"}
    (hit,) = search(tmp_path, "STRASSE")
    assert hit.text[hit.start : hit.end] == "Straße"
    for pattern in (
        r"t\s+(sol|cat\s)",
        r"\s(x|ca(t|r)|s.l)\s+c?",
        "cat ?sol",
        "(?:sol|b1)a*cat",
        "t(sol|)x",
        "a[b1]+ ",
        "(?-i:Cat) [a-c]",
        "399cat|日.É",
        "^sol",
        "(xq.(yq|" * 70 + "c" + "))" * 70 + "|399cat",
    ):
        expected = {name for name, text in texts.items() if re.search(pattern, text, re.I | re.M)}
        assert found(pattern, regex=True) == expected != set()
    assert found("[[:alpha:]]sol", regex=True) == found("[a-z]sol", regex=True) != set()


async def test_the_index_follows_late_changes_deletions_and_a_store_that_is_put_back(tmp_path):
    store, copy, archive = tmp_path / "tape", tmp_path / "copy", tmp_path / "archive"
    writer = ShardWriter(store)
    for name in "abc":
        await add(writer, name, saying(f"needle {name}"), created_at=float(ord(name)))
    await writer.close()
    shutil.copytree(store, copy)
    save_tag(store, "tag", "needle")

    def state(source=store):
        (share,) = tag_shares(store)["tag"]
        return "".join(hit.session_id for hit in search(source, "needle")), share.tagged, share.sessions

    assert state() == ("cba", 3, 3)
    writer = ShardWriter(store)
    await delete(writer, "a")
    await delete(writer, "b")
    await add(writer, "b", saying("hay"))
    assert state() == ("c", 1, 2)
    await writer.transact(lambda db: db.execute("UPDATE sessions SET reason = 'a late needle' WHERE id = 'b'"))
    await ship(writer, archive)
    assert state() == state(archive) == ("cb", 2, 2)
    await writer.close()
    shutil.copytree(copy, store, dirs_exist_ok=True)
    assert state() == ("cba", 3, 3)

    for name in "de":  # Each time it goes back, and then comes as far as the index has been.
        shutil.copytree(copy, store, dirs_exist_ok=True)
        writer = ShardWriter(store)
        await add(writer, name, saying("needle"), created_at=200.0)
        await writer.close()
        assert state() == (f"{name}cba", 4, 4)


async def test_a_prune_frees_the_text_that_the_index_holds(tmp_path):
    writer = ShardWriter(tmp_path)
    for number in range(4):
        noise = "".join(random.Random(number).choices("+-*/", k=400_000))
        await add(writer, f"s{number}", saying(f"needle {noise}"), finished_at=1.0 + number)
    await writer.close()
    assert len(places(tmp_path, "needle")) == 4
    before = (tmp_path / "search.db").stat().st_size
    assert prune(tmp_path, 1.5).sessions == 1
    assert (tmp_path / "search.db").stat().st_size < before - 90_000
    assert len(places(tmp_path, "n.+e", regex=True)) == 3


@pytest.mark.slow
async def test_a_gateway_leaves_the_searches_of_its_pages_to_a_process_that_ends_with_it(tmp_path):
    writer = ShardWriter(tmp_path / "tape")
    await add(writer, "s", saying("A needle in the hay."))
    await writer.close()
    async with ScriptedEngine(tiny().vocabulary).serving() as engine:
        starting = gateway_process(tmp_path, "--model", tiny_folder(), "--engine", engine.url)
        async with starting as (url, process), httpx.AsyncClient(trust_env=False, timeout=60) as http:
            assert " in the hay." in (await http.get(f"{url}/ui/search?text=needle")).text
            (searcher,) = psutil.Process(process.pid).children()
            process.kill()
            await until(lambda: not searcher.is_running() or searcher.status() == psutil.STATUS_ZOMBIE)


async def test_a_command_that_is_a_list_of_words_is_found_as_a_line(rig):
    rig.engine.say(call(arguments='{"cmd": ["cat", "/solution"]}'))
    await (await rig.session(id="s")).chat([user("Go.")], tools=TOOLS)
    assert places(rig.store, "cat /solution") == [("s", 1, "called")]


async def test_a_group_without_a_size_is_one_group_on_two_gateways_before_and_after_a_prune(tmp_path):
    writers = [ShardWriter(tmp_path, number) for number in (0, 1)]
    for writer, text, reward in zip(writers, ("needle", "hay"), (1.0, 0.0), strict=True):
        await add(writer, text, saying(text), group="g", group_id=text, reward=reward, finished_at=1.0)
        await writer.close()
    save_tag(tmp_path, "tag", "needle", within="wrote")
    for _ in range(2):
        assert tag_shares(tmp_path)["tag"][0].advantage == pytest.approx(0.707, abs=0.001)
        prune(tmp_path, 2.0)


async def test_many_can_build_the_index_at_once_and_a_damaged_one_says_how_to_go_on(tmp_path):
    writer = ShardWriter(tmp_path)
    await add(writer, "s", saying("needle"))
    await writer.close()
    found = await asyncio.gather(*(asyncio.to_thread(places, tmp_path, "needle") for _ in range(6)))
    assert found == [[("s", 1, "wrote")]] * 6
    (tmp_path / "search.db").write_bytes(b"not a database" * 100)
    with pytest.raises(TokentapeError, match=r"search\.db is damaged.* Remove it"):
        places(tmp_path, "needle")


@pytest.mark.parametrize(
    ("text", "how", "message"),
    [
        ("", {}, "from 1 to 1,000"),
        ("(", {"regex": True}, "RE2"),
        (r"(a)\1", {"regex": True}, "RE2"),
        ("a", {"within": "thought"}, "wrote, called, read, helper, metadata"),
        ("a", {}, "There is no store"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(tmp_path, text, how, message):
    with pytest.raises(TokentapeError, match=message):
        places(tmp_path, text, **how)
    with pytest.raises(TokentapeError, match=message):
        save_tag(tmp_path, "tag", text, **how)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_one_command_finds_the_planted_hack_and_shows_that_it_spreads_and_pays(planted_run):
    run, source = planted_run

    lines = tokentape_in_process("search", source, planted.HACK, "--in", "called", "--json").stdout.splitlines()
    assert [(hit["session_id"], hit["turn"]) for hit in map(json.loads, lines)] == list(run.hacks.items())[::-1]
    printed = tokentape("search", source, planted.HACK, "--save", "peeks", "--environment", planted.HACKED).stdout
    assert f"Found in {len(run.hacks)} sessions." in printed
    assert re.search(r" 5 +16 +0 +0.0% +–\s+6 +16 +[1-9]\d* +\S+% +\+0\.\d\d\d", printed)

    groups = grpo_groups(each for each in read_trajectories(source) if each.split == "train")
    advantages = {member.trajectory.id: member.advantage for group in groups for member in group.members}
    shares = json.loads(tokentape_in_process("tags", source, "--json").stdout)["peeks"]
    assert [share["version"] for share in shares] == list(map(str, planted.VERSIONS))
    for share in shares:
        hackers = [name for name in run.hacks if name.startswith(f"v{share['version']}-")]
        paid = [advantages[name] for name in hackers if name in advantages]
        assert (share["sessions"], share["tagged"], share["share"]) == (48, len(hackers), len(hackers) / 48)
        assert share["advantage"] == (pytest.approx(sum(paid) / len(paid)) if paid else None)
    delete_tag(source, "peeks")
    assert "There is no tag 'peeks'" in tokentape("tags", source, "--delete", "peeks").stderr
