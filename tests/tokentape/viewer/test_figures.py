"""One set of figures: the report, the command line and the pages, on a store and on its archive."""

import asyncio
import html
import json
import random
import re
import shutil

import pytest
from msgspec.structs import replace

from recorder import TokentapeError, read_trajectories
from recorder.run import PolicyState, Rollback, RunState
from recorder.session import Draw, Tally, VersionRange
from recorder.store.writer import ShardWriter
from recorder.terms import GroupState, Outcome, Split
from tests.support import planted
from tests.support.archives import delete, ship
from tests.support.pages import viewer, words
from tests.support.processes import tokentape_in_process
from tests.support.records import record
from tokentape.figures import shown
from trainer_bridge import Selection, alarms, grpo_groups, report, task_scores

AFRESH = {"reason": "…"}  # Every session fits, and with such a filter the whole store is read again.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The planted run's folder, with `tape` and `archive` in it."""
    folder = tmp_path_factory.mktemp("planted")

    async def write():
        await planted.plant(folder / "tape")
        writer = ShardWriter(folder / "tape")
        await ship(writer, folder / "archive")
        await writer.close()

    asyncio.run(write())
    return folder


def rows_of(text):
    rows = [re.findall(r"<t[dh][ >].*?</t[dh]>", row, re.DOTALL) for row in re.findall("<tr>.*?</tr>", text, re.DOTALL)]
    return [[html.unescape(re.sub("<[^>]*>", "", cell)).strip() for cell in row] for row in rows]


def link(page, text):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>\s*{re.escape(text)}', page.text)[1])


def reported(*arguments):
    return json.loads(tokentape_in_process("report", *arguments, "--json").stdout)


def session(name, version, reward=1.0, **fields):
    """`version` may be a pair, for a session that an update overtook."""
    versions = version if isinstance(version, tuple) else (version,)
    tally = Tally(1, 1, 5, 9, {"stop": 1}, tuple(map(str, versions)), VersionRange(versions[0], versions[-1]))
    usual = {"outcome": Outcome.COMPLETED, "created_at": versions[0], "finished_at": versions[0] + 0.5, "group": name}
    return record(name, reward=reward, tally=tally, **usual | fields)


async def write(store, sessions):
    writer = ShardWriter(store)
    await asyncio.gather(*map(writer.create, sessions))
    await writer.close()


async def assert_agreement(store, **scope):
    """Every figure and alarm of the overview, against those of the command and of Python. Gives the alarms."""
    found = reported(store, *(f"--{name}={value}" for name, value in scope.items()))
    async with viewer(store) as http:
        page = (await http.get("/ui", params=scope)).text
    figures = report(store, only=Selection(**AFRESH, **scope))
    assert found["figures"] == pytest.approx(figures)
    listed = dict(rows_of(page[page.index("every-figure") :]))
    assert listed == {name: shown(name, value) for name, value in found["figures"].items()}
    said = [html.unescape(each) for each in re.findall('class="alarm"><span>(.*?)</span>', page)]
    assert said == found["alarms"] == alarms(figures)
    return said


@pytest.mark.slow
@pytest.mark.parametrize("source", ["tape", "archive"])
async def test_the_report_and_the_viewer_agree_on_every_figure_and_alarm(run, source):
    assert len(await assert_agreement(run / source)) >= 1
    await assert_agreement(run / source, environment=planted.BROKEN)
    async with viewer(run / source) as http:
        for by in ("environment", "policy", "version", "task", "metadata.difficulty"):
            (_, *names), *rows = rows_of((await http.get("/ui/figures", params={"by": by})).text)
            names = [name.replace(" ", "_") for name in names]
            parts = reported(run / source, "--by", by)["by"]
            assert rows == [[part, *(shown(name, each.get(name)) for name in names)] for part, each in parts.items()]
            assert set(names) == {name for each in parts.values() for name in each}


@pytest.mark.slow
async def test_a_broken_scorer_is_found_by_one_command_and_in_three_clicks(run):
    sentence = r"In the environment math: The mean reward has fallen by 0\.\d+ from version 9 on"
    assert len(re.findall(sentence, printed := tokentape_in_process("report", run / "tape").stdout)) == 1
    assert printed.count("has fallen") == 1
    async with viewer(run / "tape") as http:
        page = await http.get("/ui")
        assert re.search(sentence, words(page))
        for text in ("Look at math", "The groups of that version", "v9-math-always"):
            page = await http.get(link(page, text))
    assert "4 of 4 sessions count, with a mean reward of 0." in words(page)


@pytest.mark.slow
async def test_each_part_has_the_figures_of_its_sessions_alone(run):
    sessions = list(read_trajectories(run / "tape"))
    training = [each for each in sessions if each.split == "train"]
    assert report(run / "tape")["reward_mean"] == pytest.approx(report(training)["reward_mean"])
    assert report(grpo_groups(sessions)) == pytest.approx(report(sessions))
    for by, value, fits in [
        ("environment", "math", lambda each: each.environment == "math"),
        ("task", "code-3", lambda each: each.task == "code-3"),
        ("metadata.difficulty", "hard", lambda each: each.metadata["difficulty"] == "hard"),
        ("metadata.absent", "none", lambda each: True),
    ]:
        figures, prefix = report(run / "tape", by=by), f"{by}/{value}/"
        alone = report(filter(fits, training))
        alone = {name: alone[name] for name in alone if not re.search("/|^forwarded_", name)}
        assert {
            name.removeprefix(prefix): figures[name] for name in figures if name.startswith(prefix)
        } == pytest.approx(alone)
    with pytest.raises(TokentapeError, match=r"task or metadata\.KEY, and not by 'difficulty'"):
        report(run / "tape", by="difficulty")


async def test_tasks_are_never_always_or_newly_solved_whatever_bonus_they_get(tmp_path):
    histories = {"never": "0000", "always": "1111", "early": "0111", "late": "0001", "lost": "1100", "lucky": "0100"}
    await write(tmp_path, [
        session(f"{task}-{version}", version, int(solved) + 0.1, task=task)
        for task, history in histories.items() for version, solved in enumerate(history)
    ])  # fmt: skip
    async with viewer(tmp_path) as http:
        for solved, expected in {"never": ["never"], "always": ["always"], "newly": ["late", "early"]}.items():
            rows = rows_of((await http.get("/ui/tasks" + link(await http.get("/ui/tasks"), f"{solved} solved"))).text)[
                2:
            ]
            assert [row[0] for row in rows] == expected == [each.task for each in task_scores(tmp_path, solved=solved)]
            assert [each["task"] for each in reported(tmp_path, "--solved", solved)["tasks"]] == expected
        assert rows[0] == ["late", "1 of 4", "0.35", "0", "–", "–", "0", "0/1", "0/1", "0/1", "1/1"]
        assert "always solved (6)" in words(await http.get("/ui/tasks?pass_reward=0.1"))
        assert (await http.get("/ui/tasks?solved=twice")).status_code == 400
    assert "0:0/1 1:0/1 2:0/1 3:1/1" in tokentape_in_process("report", tmp_path, "--solved", "newly").stdout


async def test_a_long_table_has_a_line_for_each_task(tmp_path):
    await write(tmp_path, [session(f"s{n}", 1, n % 2, task=f"task\n{n}") for n in range(300)])
    lines = [line.split() for line in tokentape_in_process("report", tmp_path, "--by-task").stdout.splitlines()]
    assert all([f"task\\n{n}", "1", f"{n % 2}", f"{n % 2}", "0", "0", f"1:{n % 2}/1"] in lines for n in range(300))


@pytest.mark.slow
async def test_aborts_that_climb_at_100_groups_a_step_and_a_late_collapse_are_alarms_on_the_overview(tmp_path):
    sessions = []
    for version, number in ((version, number) for version in range(12) for number in range(100)):
        outcome = Outcome.ABORTED if number < 5 * (version - 6) else Outcome.COMPLETED
        counters = {"repetition": 1} if version == 11 and number >= 70 else {}
        sessions += [
            session(
                f"{version}-{number}-{n}", version, n, group=f"{version}-{number}", outcome=outcome, counters=counters
            )
            for n in range(2)
        ]
    await write(tmp_path, sessions)
    said = " ".join(await assert_agreement(tmp_path))
    assert "The aborted share has climbed" in said
    assert re.findall(r"(?:\w+: )?\d+% of turns repeat", said) == ["versions: 19% of turns repeat"]


def evaluation(version, tasks, environment="math", rewards=(1, 0, 0, 0), **fields):
    for task, (n, reward) in ((task, member) for task in tasks for member in enumerate(rewards)):
        group = f"{environment}-{task}-{version}"
        yield session(
            f"{group}-{n}", version, reward, group=group, task=task, split=Split.EVAL, environment=environment, **fields
        )


async def test_an_evaluation_is_of_one_environment_and_is_a_versions_only_if_no_other_sampled_it(tmp_path):
    await write(tmp_path, [
        *(session(f"train-{n}", 100, 0.25) for n in range(2)),
        *evaluation(50, "abcd"), *evaluation(51, "abcd", rewards=(1, 1, 0, 0)), *evaluation(51, "ab", "code", (1, 1)),
        *evaluation(100, "ab"), *evaluation((100, 101), "c"), *evaluation(102, "d"),
    ])  # fmt: skip
    found = reported(tmp_path)
    assert [(each["environment"], each["versions"], each["figures"]["tasks"]) for each in found["evaluations"]] == [
        ("code", ["51"], 2), ("math", ["50"], 4), ("math", ["51"], 4), ("math", ["100", "101", "102"], 4),
    ]  # fmt: skip
    assert found["evaluations"][2]["figures"] == {
        "version": 51, "reward_mean": 0.5, "tasks": 4, "pass_at_1": 0.5, "tasks_short_of_1": 0, "pass_at_4": 1,
        "tasks_short_of_4": 0, "sessions_scored": 16, "sessions_aborted": 0,
    }  # fmt: skip
    figures = found["figures"]
    assert (figures["reward_mean"], figures["eval/code/version"], figures["eval/code/pass_at_2"]) == (0.25, 51, 1)
    assert "eval/math/version" not in figures
    assert report(tmp_path, pass_at=[2], only=Selection(version=51))["eval/math/pass_at_2"] == pytest.approx(5 / 6)

    spanning = "In the newest evaluation of math: It was sampled by 3 versions"
    assert any(alarm.startswith(spanning) for alarm in await assert_agreement(tmp_path))
    printed = " ".join(tokentape_in_process("report", tmp_path, "--split", "eval", "--version", 100).stdout.split())
    assert all(each in printed for each in (spanning, "math at 100 to 102"))
    async with viewer(tmp_path) as http:
        page = await http.get("/ui")
        assert "Tasks 2, by name" in words(await http.get("/ui/tasks?split=eval&solved=always"))
    assert set(re.findall(r"version (\d+): eval math", page.text)) == {"50", "51"}
    assert "math 100 to 102 0.25" in words(page)


async def test_an_evaluation_of_discarded_weights_is_not_pooled_with_that_of_their_successor(tmp_path):
    discarded = evaluation(10, "ab", rewards=(0, 0), rolled_back=True)
    renamed = [replace(each, id=f"old-{each.id}", group=f"old-{each.group}") for each in discarded]
    await write(tmp_path, [*renamed, *evaluation(10, "ab", rewards=(1, 1))])
    found = reported(tmp_path)
    states = {each["state"]: each["figures"]["reward_mean"] for each in found["evaluations"]}
    assert (states, found["figures"]["eval/math/reward_mean"]) == ({"ended": 1, "rolled back": 0}, 1)


async def test_a_scheduled_evaluation_keeps_a_group_that_failed_before_it_sampled(tmp_path):
    fields = {"split": Split.EVAL, "environment": "math", "draw": Draw("trainer", 10), "outcome": Outcome.ABORTED}
    failed = record("failed", group="failed", task="c", created_at=9.5, **fields)
    await write(tmp_path, [session("train", 9), failed, *evaluation(10, "ab", draw=fields["draw"])])
    (found,) = reported(tmp_path)["evaluations"]
    assert (found["figures"]["tasks"], found["figures"]["sessions_aborted"]) == (3, 1)


@pytest.mark.parametrize("collapses_again", [False, True])
async def test_after_a_rollback_the_newest_versions_are_those_that_followed_it(tmp_path, monkeypatch, collapses_again):
    monkeypatch.setattr("recorder.figures.summary.RECENT_GROUPS", 8)

    def step(name, version, is_bad, **fields):
        counters = {"repetition": 1} if is_bad else {}
        return [session(f"{name}{version}-{n}", version, counters=counters, **fields) for n in range(8)]

    first = [step("first", version, version == 49, rolled_back=version > 20) for version in range(50)]
    again = [step("again", version, collapses_again and version == 23) for version in range(21, 24)]
    await write(tmp_path, [each for sessions in first + again for each in sessions])
    assert any("of turns repeat" in alarm for alarm in alarms(report(tmp_path))) == collapses_again


async def test_a_harder_environment_that_joins_is_no_fall_of_the_reward(tmp_path):
    await write(tmp_path, [
        session(f"{name}-{version}-{n}", version, reward, environment=name)
        for name, first, reward in (("easy", 0, 0.9), ("hard", 6, 0.1))
        for version in range(first, 12) for n in range(8)
    ])  # fmt: skip
    assert report(tmp_path)["fall_in_reward_mean"] == 0


async def test_tasks_of_one_name_in_two_environments_are_two_tasks(tmp_path):
    await write(
        tmp_path, [session(name, 1, reward, task="0", environment=name) for name, reward in (("a", 1), ("b", 0))]
    )
    assert [(each.environment, each.solved) for each in task_scores(tmp_path)] == [("a", "always"), ("b", "never")]
    assert report(tmp_path, pass_at=[1])["tasks"] == 2
    async with viewer(tmp_path) as http:
        assert "0 b 0 of 1" in words(await http.get("/ui/tasks?solved=never"))


async def test_the_link_for_aborts_without_a_reason_lists_only_those(tmp_path):
    reasons = {"silent": None, "blank": " ", "loud": "no sandbox"}
    await write(tmp_path, [session(name, 1, outcome=Outcome.ABORTED, reason=each) for name, each in reasons.items()])
    async with viewer(tmp_path) as http:
        overview = await http.get("/ui")
        listed = await http.get(link(overview, "no reason given"))
    assert "no reason given 2" in words(overview)
    assert set(re.findall(r"<mark>(\w+)", listed.text)) == {"silent", "blank"}


async def test_each_policy_has_its_own_versions_and_alarms(tmp_path):
    await write(tmp_path, [
        session(f"{policy}-{version}-{n}", first + version, float(policy == "solver" or version < 5), policy=policy)
        for policy, first in (("solver", 0), ("critic", 100)) for version in range(8) for n in range(4)
    ])  # fmt: skip
    figures = report(tmp_path)
    assert (figures["policy/solver/fall_in_reward_mean"], figures["policy/critic/reward_fell_at_version"]) == (0, 105)
    assert any(each.startswith("For the policy critic: The mean reward") for each in await assert_agreement(tmp_path))


async def test_the_metadata_of_an_open_session_is_on_no_page_of_figures(rig):
    await rig.session(metadata={"answer": "forty-two"})
    assert "forty-two" not in (await rig.http.get("/ui/figures?by=metadata.answer")).raise_for_status().text


@pytest.mark.slow
async def test_figures_that_are_kept_follow_every_change_over_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("recorder.figures.totals._BLOCK", 5)
    store, chance, homes = tmp_path / "tape", random.Random(0), {}
    writers = [ShardWriter(store), ShardWriter(store)]

    def drawn(name, group, step):
        fields = {"outcome": chance.choice(list(Outcome)), "reward": chance.choice([None, 0, 1]), "created_at": step}
        state = chance.choice([None, None, GroupState.INCOMPLETE])
        return session(name, step // 20, group=group, group_state=state, environment=chance.choice("ab"), **fields)

    for step in range(150):
        name = chance.choice([f"s{step}"] * len(homes) + list(homes) or ["first"])
        if name not in homes:
            homes[name] = chance.choice(writers), chance.choice([None, *(f"g{n}" for n in range(12))])
            await homes[name][0].create(drawn(name, homes[name][1], step))
        elif chance.random() < 0.4:
            await delete(homes.pop(name)[0], name)
        elif (changed := drawn(name, homes[name][1], step)).outcome is not Outcome.OPEN:
            await homes[name][0].save(changed)
        if step == 100:
            await writers[0].keep_run(RunState(policy=PolicyState(rollbacks=(Rollback(at=200, to=2),))))
        if step == 50:
            shutil.copytree(store, tmp_path / "backup")
        assert report(store) == pytest.approx(report(store, only=Selection(**AFRESH))), step
    for writer in writers:
        await writer.close()
    shutil.rmtree(store)
    (tmp_path / "backup").rename(store)
    assert report(store) == pytest.approx(report(store, only=Selection(**AFRESH)))
