"""The verdict, the clock and a turn's times, as functions of the requests' records."""

import math
from types import SimpleNamespace

import pytest

from recorder.outcomes import verdict
from recorder.requests import (
    Cause,
    Evidence,
    Kind,
    RequestRecord,
    Wait,
    engine_and_held_seconds,
    seconds_of,
    uncharged_waits,
    was_held,
    within,
)
from recorder.terms import Reason


def requests(text):
    """From words such as `main:engine_failed`. An exclamation mark makes the ending a flaw too."""
    for word in text.split():
        kind, _, ending = word.rstrip("!").partition(":")
        reason = Reason(ending) if ending else None
        yield RequestRecord(Kind(kind), 0, 1, ending=reason, flaw=reason if word.endswith("!") else None)


def finish(text):
    said = {"hit_limit": False, "agent_failed": False, "interrupted": False, "agent_ended_first": None}
    return SimpleNamespace(reason=None, **said | {word.lstrip("-"): word[0] != "-" for word in text.split()})


def waits(text):
    """From words such as `pause:2-5`."""
    spans = [word.partition(":") for word in text.split()]
    return [Wait(*map(float, span.split("-")), Cause(cause)) for cause, _, span in spans]


@pytest.mark.parametrize(
    ("records", "said", "expected"),
    [
        ("main", "", "completed"),
        ("main", "interrupted", "aborted interrupted"),
        ("main", "hit_limit", "truncated"),
        ("main", "agent_failed", "aborted agent_failed"),
        ("main:max_tokens!", "", "truncated max_tokens"),
        ("main:max_tokens!", "agent_failed", "truncated max_tokens"),
        ("main:max_tokens! main", "agent_failed", "aborted agent_failed"),
        ("main:max_tokens! side_call stray", "agent_failed", "truncated max_tokens"),
        ("main:max_tokens! helper:invalid_request!", "agent_failed", "aborted agent_failed"),
        ("main:max_tokens! helper:invalid_request! helper", "agent_failed", "truncated max_tokens"),
        ("main subagent:context_overflow!", "", "completed"),
        ("main subagent:context_overflow!", "agent_failed", "truncated context_overflow"),
        ("main unread:session_limit!", "", "truncated session_limit"),
        ("main:hang_up", "agent_failed", "aborted agent_failed"),
        ("main:engine_failed", "hit_limit", "aborted engine_failed"),
        ("main:engine_failed main", "", "completed"),
        ("main:engine_failed stray side_call subagent helper compaction", "", "aborted engine_failed"),
        ("main:engine_failed main:context_overflow!", "agent_failed", "aborted engine_failed"),
        ("main compaction:hang_up_while_held side_call", "", "aborted hang_up_while_held"),
        ("main helper:engine_failed", "", "aborted engine_failed"),
        ("main subagent:bad_evidence subagent", "", "completed"),
        ("main stray:engine_failed", "hit_limit", "truncated"),
        ("main stray:context_overflow!", "", "completed"),
    ],
)
def test_the_verdict(records, said, expected):
    assert " ".join(filter(None, verdict(Evidence(tuple(requests(records))), finish(said)))) == expected


@pytest.mark.parametrize(
    ("interruption", "made_a_call", "said", "outcome"),
    [
        ("gateway_crashed", False, "", "aborted"),
        ("gateway_crashed", True, "agent_ended_first", "completed"),
        ("gateway_stopped", False, "", "completed"),
        ("gateway_stopped", True, "", "aborted"),
        ("gateway_stopped", False, "hit_limit", "aborted"),
        ("gateway_stopped", False, "-agent_ended_first", "aborted"),
        (None, True, "-agent_ended_first", "completed"),
    ],
)
def test_the_verdict_when_the_gateway_went_away(interruption, made_a_call, said, outcome):
    last = RequestRecord(Kind.MAIN, 0, 1, made_a_call=made_a_call)
    assert verdict(Evidence((last,), interruption and Reason(interruption)), finish(said))[0] == outcome


@pytest.mark.parametrize(
    ("records", "wall", "agent"),
    [
        ([("main", 0, 10, "queue:0-2 pause:1-3 engine:3-10")], 3, 10),
        ([("main", 0, 10, "own_queue:0-4 retry:4-5 outage:5-6")], 1, 10),
        ([("subagent", 0, 10, "queue:0-2"), ("stray", 0, 10, "engine:0-10")], 2, 2),
        ([("main", 0, 4, ""), ("compaction", 6, 9, "")], 0, 7),
        ([("main", 0, math.inf, ""), ("main", 5, 7, "")], 0, 7),
        ([("main", 90, math.inf, "queue:95-inf")], 5, 10),
    ],
)
def test_the_seconds_of_the_first_hundred_that_a_time_limit_is_not_charged_for(records, wall, agent):
    records = [RequestRecord(Kind(kind), start, end, waits(text)) for kind, start, end, text in records]
    found = [seconds_of(within(uncharged_waits(records, is_agents), 0, 100)) for is_agents in (False, True)]
    assert found == [wall, agent]


@pytest.mark.parametrize(
    ("text", "by_a_hang_up", "by_a_finish"),
    [
        ("engine:0-10", False, False),
        ("own_queue:0-10", False, False),
        ("engine:0-9 pause:9-10", True, True),
        ("queue:0-4 engine:4-10", False, False),
        ("queue:0-3 pause:2-6 engine:6-10", True, False),
        ("engine:0-10 silence:1-7", True, False),
        ("retry:1-1 engine:1-10", True, True),
    ],
)
def test_whether_a_request_that_was_given_up_after_ten_seconds_was_held(text, by_a_hang_up, by_a_finish):
    record = RequestRecord(Kind.MAIN, 0, 10, waits(text))
    assert (was_held(record, has_hung_up=True), was_held(record, has_hung_up=False)) == (by_a_hang_up, by_a_finish)


def test_no_second_of_a_turn_counts_twice():
    assert engine_and_held_seconds(waits("queue:0-2 engine:2-6 engine:3-7 pause:5-9 engine:9-10")) == (6, 4)
