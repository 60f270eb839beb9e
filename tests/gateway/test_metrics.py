import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.logs import _OneLine
from tests.support.groups import member, take, whole_group
from tests.support.rig import until, user
from tests.support.stores import record_a_group
from trainer_bridge import report


async def test_metrics_count_what_the_engine_and_the_trajectories_do_under_bounded_labels(start):
    rig = await start(admin_key="k")
    await record_a_group(rig)
    rig.engine.then("Busy", status=500)
    await (await rig.session()).chat([user("Hello.")], temperature=0)

    async def samples():
        families = text_string_to_metric_families((await rig.http.get("/metrics")).text)
        return {(s.name.removeprefix("tokentape_"), *s.labels.values()): s.value for f in families for s in f.samples}

    async def the_loop_was_watched():
        return (await samples())["event_loop_lag_seconds_count",]

    await until(the_loop_was_watched)
    found, calls = await samples(), [call for call in rig.engine.log if call.ids]
    expected = {
        ("turns_total", "stop"): 6,
        ("sampled_tokens_total",): sum(len(call.ids) for call in calls),
        ("prompt_tokens_total",): sum(len(call.prompt) for call in calls),
        ("events_total", "fork_changed_message"): 1,
        ("events_total", "engine_retried"): 1,
        ("events_total", "sampling_overridden"): 1,
        ("events_total", "expired"): 0,
        ("finished_sessions_total", "aborted", "callers"): 1,
        ("engine_seconds_count",): 6,
        ("gateway_seconds_count",): 6,
        ("open_sessions",): 1,
        ("running_turns",): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert (await rig.http.get("/metrics", headers={"Authorization": ""})).status_code == 401


async def test_metrics_have_the_reports_figures_and_alarms(rig):
    await whole_group(rig, "a", (1, 0), environment="code")
    await whole_group(rig, "b", (0, 0), environment="math")
    await member(rig, "c", 1, settings={"environment": "math"}, rewards={"any/name": 1})
    await take(rig, 3)
    await until(lambda: any(name.startswith("drawn_by") for name in report(rig.store)))
    families = {
        each.name: each.samples for each in text_string_to_metric_families((await rig.http.get("/metrics")).text)
    }
    found = {
        f"{each.labels['part']}/{each.labels['figure']}".lstrip("/"): each.value
        for each in families["tokentape_figure"]
    }
    from_totals = {name: value for name, value in report(rig.store).items() if not name.startswith("forwarded")}
    assert found == {name: value for name, value in from_totals.items() if "any/name" not in name}
    assert [each.labels for each in families["tokentape_alarm"]] == [
        {"figure": "no_spread_share", "part": part} for part in ("", "environment/math")
    ]


@pytest.mark.parametrize("form", ["text", "json"])
def test_an_event_is_one_line_that_names_its_session(form):
    record = logging.makeLogRecord({"msg": "one\ntwo \x1b[2J", "levelname": "ERROR", "session": "s1"})
    line = _OneLine(form, None).format(record)
    assert line.isprintable()
    assert (
        json.loads(line)["session"] == "s1" if form == "json" else line.endswith(r"ERROR session=s1 one\ntwo \x1b[2J")
    )
