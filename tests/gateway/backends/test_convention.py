import pytest

from gateway.backends.base import Generation
from gateway.backends.description import probe_convention
from gateway.errors import EngineUnavailable
from tests.support.models import tiny


class Probed:
    def __init__(self, greedy, hot):
        self.answers = {0.0: greedy, 2.0: hot}

    async def generate(self, job, on_tokens=None):
        if (logprob := self.answers[job.sampling.temperature]) is None:
            raise EngineUnavailable("down")
        return Generation([1], [logprob], "length")


@pytest.mark.parametrize(
    ("greedy", "hot", "convention"),
    [
        (-1.5, -1.52, "raw"),
        (-1.5, -5.0, "after_temperature"),
        (-1.5, 0.0, "after_top_p"),
        (-0.01, 0.0, "unknown"),
        (-1.5, -0.7, "unknown"),
        (-1.5, None, "unknown"),
    ],
)
async def test_the_probe_names_a_logprob_convention_only_when_it_is_unambiguous(greedy, hot, convention, caplog):
    assert await probe_convention(Probed(greedy, hot), tiny()) == convention
    assert bool(caplog.records) == (convention == "unknown")
