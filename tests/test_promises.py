"""The check that nearly every test ends with has to be able to fail."""

import copy

import pytest

from tests.support.engine import Call
from tests.support.promises import assert_exact_and_once

LOG = [Call([1, 2], {}, [3, 4], [-0.1, -0.2])]
STREAM = {
    "token_ids": [1, 2, 3, 4],
    "loss_mask": [0, 0, 1, 1],
    "logprobs": [0.0, 0.0, -0.1, -0.2],
    "versions": [{"version": "1", "start": 2, "end": 4}],
}
UNTRAINED_END = {"loss_mask": [0, 0, 1, 0], "logprobs": [0, 0, -0.1, 0], "versions": [{"start": 2, "end": 3}]}


def test_the_exactness_check_passes_a_true_stream():
    assert_exact_and_once(LOG, [{"streams": [STREAM]}])


@pytest.mark.parametrize(
    ("streams", "expectations", "complaint"),
    [
        ([STREAM | {"token_ids": [1, 9, 3, 4]}], {}, "not the engine's prompt"),
        ([STREAM | {"token_ids": [1, 2, 3, 9]}], {}, "not the one sampled"),
        ([STREAM | {"logprobs": [0, 0, -0.1, -0.25]}], {}, "not one that the engine gave"),
        ([STREAM | {"versions": []}], {}, "versions and mask"),
        ([STREAM | UNTRAINED_END], {}, "are not trained"),
        ([STREAM, copy.deepcopy(STREAM)], {}, "trained twice"),
        ([], {}, "are not trained"),
        ([STREAM], {"untrained": [0]}, "must not be trained"),
    ],
)
def test_the_exactness_check_fails_a_false_stream(streams, expectations, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_exact_and_once(LOG, [{"streams": streams}], **expectations)


CLEARED = STREAM | {"loss_mask": [0] * 4, "logprobs": [0.0] * 4, "versions": []}


@pytest.mark.parametrize(("marks", "purpose"), [({"untrained": ["t"]}, "main"), ({}, "helper")])
def test_the_exactness_check_knows_turns_that_are_only_context(marks, purpose):
    def check(stream):
        session = {"streams": [stream | {"turn_ids": ["t"], "purpose": purpose}], **marks}
        assert_exact_and_once(LOG, [session | {"turns": [{"id": "t", "start": 2, "end": 4}]}])

    check(CLEARED)
    with pytest.raises(AssertionError, match="untrained turn has a mask"):
        check(STREAM)
    with pytest.raises(AssertionError, match="not what the engine sampled"):
        check(CLEARED | {"token_ids": [1, 2, 3, 9]})
