import json

import pytest

from recorder import TokentapeError
from tests.support.processes import tokentape
from tests.support.rig import user
from trainer_bridge import export
from trainer_bridge.offline.late_rewards import read_rewards


def read(tmp_path, content):
    (tmp_path / "rewards").write_bytes(content if isinstance(content, bytes) else content.encode())
    return {session: late.scoring.reward for session, late in read_rewards(tmp_path / "rewards").items()}


@pytest.mark.parametrize(
    "content",
    [
        "session_id,reward\na,0.5\nb,-1.125\n",
        "\ufeffSession ID ; Reward\r\n\r\na ; 0,5\r\n;\r\nb;-1,125\r\n",
        'Scores, run 3\n\nnote,SESSION-ID,score,id\n"x, y",a,"0,5",1\n,b,"\N{MINUS SIGN}1,125",2',
        "session\treward\ra\t5e-1\rb\t-1.1250\r".encode("utf-16"),
        "sep=;\nid;reward;\na;.5;\nid;reward;\nb;-1.125;\na;0.50;\n",
        '\ufeff{"Session Id": "a", "reward": 0.5}\r\n\n{"session_id": "b", "Reward": -1.125, "why": "\u2028"}',
        json.dumps([{"id": "a", "reward": 0.5}, {"id": "b", "reward": {"reward": -1.125}}], indent=2),
        'id,reward\na,"{""reward"": 0.5, ""rewards"": {""tests"": true}}"\nb,-1.125',
    ],
)
def test_a_rewards_file_is_read_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == {"a": 0.5, "b": -1.125}


@pytest.mark.parametrize(
    "content", ['[{"id":"a","reward":true},{"id":"b","reward":false}]', "id,reward\na,TRUE\nb,False"]
)
def test_true_is_a_reward_of_one(tmp_path, content):
    assert read(tmp_path, content) == {"a": 1, "b": 0}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id;reward\na;1,234", "line 2, has the reward 1,234, which may be 1.234 or 1234"),
        ("id;reward\na;0,5\nb;1.234", "line 3, has the reward 1.234, which may be"),
        ('id,reward\na,"1,234"', "may be"),
        ("id,reward\na,0,5", "line 2, has a cell under no heading"),
        ("id,reward,note\na,0,5,", "under no heading"),
        ("id,reward,\na,0,5", "under no heading"),
        ("id,reward\na,50%", "'50%', which isn't a plain, finite number"),
        ("id,reward\na,1e999", "finite"),
        ("id,reward\n,1", "line 2, has no session id"),
        ("id,reward\na,1\na,0", "line 3, and .*line 2, disagree about session a"),
        ("id,reward,Reward\na,1,0", "two fields named 'reward'"),
        ("a,1\nb,0", "no header line"),
        ('{"id": "a", "reward": NaN}', "finite"),
        ('{"id": "a", "reward": 1e31}', "line 1, can't be used: reward: "),
        ('[{"id": "a", "reward": 1}, 7]', "item 2, has to be an object"),
        ('{\n  "a": 1\n}', "an object over several lines"),
        ('{"id": "a", "reward": {"untrained": ["t1"]}, "untrained": ["t2"]}', "line 1, gives untrained twice"),
        ("id,reward,turn_rewards\na,1,0.5", "line 2, can't be used: turn_rewards"),
        (b"PK\x03\x04", "a spreadsheet"),
        ('{"id": "a"}', "line 1, has to be an object with a session_id and a reward"),
        ('{"id": "a", "reward": 1}\n{"id": ', "line 2, isn't JSON"),
        (b"id,reward\n\xe9,1", "UTF-8"),
    ],
)
def test_an_ambiguous_rewards_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(TokentapeError, match=cause):
        read(tmp_path, content)


@pytest.fixture
async def store(rig):
    endings = {"open": None, "done": {}, "scored": {"reward": 5}, "lost": {"outcome": "aborted"}, "unnamed": None}
    for name, finish in endings.items():
        agent = await rig.session(id=name, group="g" if name == "scored" else None)
        await agent.chat([user("Hello.")])
        if finish is not None:
            await agent.finish(**finish)
    return rig.store


@pytest.mark.slow
async def test_late_rewards_finish_and_group_sessions_but_revive_none(store, tmp_path):
    (tmp_path / "r.csv").write_text("session_id,reward,group\nopen,1,g\ndone,0,g\nscored,1,\nlost,0,g\n")
    done = tokentape("export", store, "-o", tmp_path / "rows.jsonl", "--rewards", tmp_path / "r.csv")
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert [(row["session_id"], row["group"], row["outcome"], round(row["advantage"], 3)) for row in rows] == [
        ("scored", "g", "completed", 0.577), ("open", "g", "completed", 0.577), ("done", "g", "completed", -1.155),
    ]  # fmt: skip
    assert all(words in done.stdout for words in ("1 aborted", "1 still open", "replaced 1 recorded reward"))


@pytest.mark.parametrize(
    ("line", "cause"), [("nobody,1,", "line 2, names the session 'nobody'"), ("scored,1,h", "but it is in 'g'")]
)
async def test_a_reward_for_an_unknown_session_or_another_group_exports_nothing(store, tmp_path, line, cause):
    (tmp_path / "r.csv").write_text(f"session_id,reward,group\n{line}")
    with pytest.raises(TokentapeError, match=cause):
        export(store, tmp_path / "rows.jsonl", rewards=tmp_path / "r.csv")
    assert not (tmp_path / "rows.jsonl").exists()


@pytest.mark.parametrize(
    "content",
    [
        'id,reward,untrained,Turn rewards,metadata\na,1,"chatcmpl-1, t2","{""t3"": 0.5}",a note',
        """id;reward;Untrained;turn_rewards\na;1;['chatcmpl-1' 't2'];{"t3": 0.5}""",
        '{"id": "a", "reward": 1, "Untrained": ["chatcmpl-1", "t2"], "turn_rewards": "{\\"t3\\": 0.5}"}',
        '{"id": "a", "reward": {"reward": 1, "turn_rewards": {"t3": 0.5}}, "untrained": ["chatcmpl-1", "t2"]}',
    ],
)
def test_signals_in_columns_of_their_own_are_not_passed_over(tmp_path, content):
    (tmp_path / "rewards").write_text(content)
    scoring = read_rewards(tmp_path / "rewards")["a"].scoring
    assert (scoring.reward, scoring.untrained, scoring.turn_rewards) == (1, ("chatcmpl-1", "t2"), {"t3": 0.5})


@pytest.mark.parametrize(
    "content",
    [
        '{"id": "a", "reward": 1, "rewards": {"kept": 2, "a": NaN, "b": null}, "turn_rewards": {"t": Infinity}}',
        '{"id": "a", "reward": {"reward": 1, "rewards": {"kept": 2}, "untrained": null}, "turn_rewards": NaN}',
        'id,reward,rewards,turn_rewards,untrained\na,1,"{""kept"": 2, ""a"": NaN}",NaN,null',
    ],
)
def test_a_signal_without_a_value_costs_no_reward(tmp_path, content):
    (tmp_path / "rewards").write_text(content)
    scoring = read_rewards(tmp_path / "rewards")["a"].scoring
    assert (scoring.reward, scoring.rewards, scoring.turn_rewards, scoring.untrained) == (1, {"kept": 2}, {}, ())
