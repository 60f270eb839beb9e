import json
import math
import statistics

import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.processes import tokentape
from tests.support.rig import TOOLS, user
from tests.support.stores import record_a_group
from trainer_bridge import alarms, export, off_policy_report, report

HELLO = [user("Hello.")]


@pytest.mark.slow
async def test_the_figures_of_a_store_and_of_its_trajectories_are_those_worked_out_by_hand(rig):
    await record_a_group(rig)
    rig.engine.version = "7"
    rig.engine.then("again " * 50)
    rig.engine.say("<tool_call>\nbroken\n</tool_call>")
    for group, finish in [("h", {"reward": 0}), ("h", {"reward": 0}), (None, {}), (None, None)]:
        agent = await rig.session(group=group)
        await agent.chat(HELLO, tools=TOOLS)
        if finish is not None:
            await agent.finish(**finish)
    lengths = [len(call.prompt) + len(call.ids) for call in rig.engine.log]
    stream_tokens = sum(lengths[n] for n in (1, 2, 3, 5, 6, 7))
    forked_prompt = len(rig.engine.log[2].prompt)
    figures = report(rig.store, current_version=8)
    assert figures == pytest.approx(report(read_trajectories(rig.store), current_version=8))
    others = [name for name in figures if name.endswith("_seconds_per_session") or name.startswith("forwarded_")]
    assert {name: figures[name] for name in figures if name not in others} == pytest.approx({
        "sessions_open": 1, "sessions_completed": 4, "sessions_truncated": 1, "sessions_aborted": 1, "groups": 2,
        "turns_ending_stop": 6, "turns_ending_length": 1, "turns_ending_loop": 0, "reward_mean": 1 / 4,
        "aborted_share": 1 / 6, "unrewarded_share": 1 / 6, "truncated_share": 1 / 5, "repeating_share": 1 / 7,
        "malformed_share": 1 / 7, "drifting_share": 0, "no_spread_share": 1 / 2, "streams_per_session": 6 / 5,
        "turns_per_session": 7 / 5, "version_lag_mean": 17 / 5, "version_lag_max": 7, "refused_share": 0,
        "trained_tokens_per_session": sum(len(rig.engine.log[n].ids) for n in (0, 1, 2, 3, 5, 6, 7)) / 5,
        "forks_changing_reply": 1, "fork_cost": stream_tokens / (stream_tokens - forked_prompt),
        "waited_share": 0, "longest_hold_seconds": 0,
        "longest_stream_mean": (max(lengths[1:3]) + sum(lengths[n] for n in (3, 5, 6, 7))) / 5,
    })  # fmt: skip
    assert len(alarms(figures)) == 5
    assert json.loads(tokentape("report", rig.store, "--json").stdout)["figures"]["version_lag_max"] == 0
    assert "14% of turns repeat themselves" in tokentape("report", rig.store).stdout


@pytest.mark.slow
async def test_an_empty_store_has_no_means_and_no_alarms(rig):
    assert set(report(rig.store).values()) == {0}
    assert "No session has ended yet" in tokentape("report", rig.store).stdout


async def test_the_off_policy_figures_are_those_worked_out_by_hand(rig, agent):
    rig.engine.say("a b c d")
    await agent.chat(HELLO)
    (session,), ratios = read_trajectories(rig.store), [0.5, 1.0, 1.25, 4.0]
    theirs = [99.0] * len(rig.engine.log[0].prompt)  # Context isn't compared, and nor is a NaN.
    theirs += [p + math.log(ratio) for p, ratio in zip(rig.engine.log[0].logprobs, [*ratios, math.nan], strict=True)]
    whole, *others = off_policy_report([(session, [theirs])])

    sizes = [abs(math.log(ratio)) for ratio in ratios]
    assert (whole.tokens, whole.clipped_share) == (4, 1 / 4)
    assert (whole.ratio_p01, whole.ratio_p50, whole.ratio_p99) == pytest.approx((0.515, 1.125, 3.9175))
    assert (whole.difference_mean, whole.difference_signed_mean) == pytest.approx((math.log(10) / 4, math.log(2.5) / 4))
    assert whole.difference_p99 == pytest.approx(statistics.quantiles(sizes, n=100, method="inclusive")[98])
    assert whole.kl_k3 == pytest.approx((6.75 - 4 - math.log(2.5)) / 4)
    assert [(each.by, each.value, each.kl_k3) for each in others] == [
        ("version", "1", whole.kl_k3),
        ("length", "up to 1k", whole.kl_k3),
    ]
    with pytest.raises(TokentapeError, match="not shifted"):
        off_policy_report([(session, [theirs[1:]])])


@pytest.mark.slow
async def test_the_off_policy_report_singles_out_the_perturbed_one_of_two_engines(rig, tmp_path):
    def perturb(_, logprobs):
        logprobs[::2] = [logprob - 0.3 for logprob in logprobs[::2]]

    second = await rig.another_engine()
    rig.engine.say(*["word " * 20] * 3)
    second.say(*["word " * 20] * 3, damage=perturb)
    agents = [await rig.session() for _ in range(6)]
    for agent in agents:
        await agent.chat(HELLO)
    for agent in agents:
        await agent.finish(reward=1)
    export(rig.store, path := tmp_path / "rows.jsonl")
    rows = [
        json.loads(line) | {"trainer_logprobs": [math.nan] * len(call.prompt) + [p + 0.001 for p in call.logprobs]}
        for line, call in zip(path.read_text().splitlines(), rig.engine.log, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    found = json.loads(tokentape("report", rig.store, "--logprobs", path, "--json").stdout)["off_policy"]
    assert [(each["by"], each["value"]) for each in found if each["stands_out"]] == [("replica", second.url)]
    assert (
        f"The replica {second.url} is further off policy" in tokentape("report", rig.store, "--logprobs", path).stdout
    )
    export(rig.store, tmp_path / "rows.parquet")
    assert "trainer_logprobs" in tokentape("report", rig.store, "--logprobs", tmp_path / "rows.parquet").stderr
