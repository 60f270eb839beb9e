from recorder.terms import Origin
from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from recorder.turn import VersionSpan
from tests.support.records import record, turn

ROOT = turn("root", None, [1], [2, 3])
LEFT = turn("left", ROOT, [4], [5])
RIGHT = turn("right", ROOT, [6], [7], origin=Origin.CHANGED_MESSAGE)
LEFT_AGAIN = turn("left again", LEFT, [8], [9])
TURNS = [ROOT, LEFT, RIGHT, LEFT_AGAIN]


def rows(trajectory):
    return [(s.token_ids.tolist(), s.loss_mask.tolist(), s.origin) for s in trajectory.streams]


def test_streams_go_by_their_leafs_age_and_the_first_trains_what_they_share():
    assert rows(build_trajectory(record("s"), Tree(TURNS))) == [
        ([1, 2, 3, 6, 7], [0, 1, 1, 0, 1], "changed_message"),
        ([1, 2, 3, 4, 5, 8, 9], [0, 0, 0, 0, 1, 0, 1], "first"),
    ]


def test_leaving_a_stream_out_does_not_untrain_a_shared_turn():
    (stream,) = build_trajectory(record("s"), Tree(TURNS)).select(lambda s: s.origin == "first").streams
    assert stream.logprobs.tolist() == [0, -0.2, -0.3, 0, -0.5, 0, -0.9]
    assert [(span.start, span.end) for span in stream.versions] == [(1, 3), (4, 5), (6, 7)]


def test_a_turn_known_not_to_have_arrived_is_in_no_stream():
    trajectory = build_trajectory(record("s"), Tree(TURNS, {"root": True, "right": False, "left again": False}))
    assert rows(trajectory) == [([1, 2, 3, 4, 5], [0, 1, 1, 0, 1], "first")]
    assert [turn.delivered for turn in trajectory.turns] == [True, None, False, False]


def test_a_token_between_two_versions_counts_as_the_older_in_whichever_order_they_were_read():
    spans = [VersionSpan(None, 0, 1, bounds) for bounds in [("9", "10"), ("10", "9"), ("b", "a")]]
    assert [(span.oldest, span.newest) for span in spans] == [("9", "10"), ("9", "10"), ("b", "a")]
