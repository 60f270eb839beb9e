"""A task set for verifiers, which finds it by this module's name."""

import verifiers.v1 as vf

__all__ = ["ReversingTaskset"]


class Word(vf.TaskData):
    answer: str


class Reversing(vf.Task[Word]):
    @vf.reward(weight=1.0)
    async def exact(self, trace: vf.Trace) -> float:
        if self.data.answer == "nekorb":
            raise OSError("the scorer's disk is gone")
        return float(trace.last_reply.strip() == self.data.answer)

    @vf.reward(weight=0.25)
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply) / 10

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class ReversingTaskset(vf.Taskset[Reversing, vf.TasksetConfig]):
    def load(self):
        return [
            Reversing(Word(prompt=f"Reverse: {word}", answer=word[::-1]), self.config.task)
            for word in ("tape", "token", "broken")
        ]
