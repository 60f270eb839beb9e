"""Checks *Exact* and *Once* against the engine's own log."""

from collections import Counter


def assert_exact_and_once(log, trajectories, untrained=(), untrained_tokens=0):
    """`untrained` lists the calls in the log of which nothing may be trained. Of the others, everything must be.

    Helpers' replies, and the turns that a finish marked as untrained, needn't be listed. A branch's inherited context
    needs no rule: if it were trained, its tokens would be trained twice.
    """
    untrained = {*untrained, *_calls_that_are_only_context(log, trajectories)}
    source = {logprob: (number, at) for number, call in enumerate(log) for at, logprob in enumerate(call.logprobs)}
    trained = Counter()
    for stream in (stream for trajectory in trajectories for stream in trajectory["streams"]):
        ids, mask, logprobs = stream["token_ids"], stream["loss_mask"], stream["logprobs"]
        assert len(ids) == len(mask) == len(logprobs), "the arrays differ in length"
        positions = [position for position, is_trained in enumerate(mask) if is_trained]
        assert [p for p, logprob in enumerate(logprobs) if logprob] == positions, "logprobs and mask disagree"
        versioned = [p for span in stream["versions"] for p in range(span["start"], span["end"])]
        assert versioned == positions, "versions and mask disagree"
        for position in positions:
            assert logprobs[position] in source, f"the logprob at {position} is not one that the engine gave"
            number, at = source[logprobs[position]]
            call = log[number]
            assert position == len(call.prompt) + at, f"the token at {position} was sampled at another position"
            assert ids[position] == call.ids[at], f"the id at {position} is not the one sampled"
            assert at > 0 or ids[:position] == call.prompt, f"the ids before {position} are not the engine's prompt"
            seen = [image["digest"] for image in stream.get("images", ()) if image["end"] <= position]
            assert seen == call.images, f"the images before {position} are not those that the engine saw"
            assert at == 0 or mask[position - 1], f"the reply at {position} is trained without its start"
            trained[number, at] += 1
    assert max(trained.values(), default=1) == 1, "a token is trained twice"
    expected = {place for place in source.values() if place[0] not in untrained}
    assert not trained.keys() - expected, "a reply that must not be trained is"
    assert len(expected - trained.keys()) == untrained_tokens, "sampled tokens are not trained"


def _calls_that_are_only_context(log, trajectories):
    """For each such turn, a call that sampled just its ids and whose logprobs are in no stream."""
    streams = [(trajectory, stream) for trajectory in trajectories for stream in trajectory["streams"]]
    in_streams = {logprob for _, stream in streams for logprob in stream["logprobs"]}
    unused = {number: call for number, call in enumerate(log) if in_streams.isdisjoint(call.logprobs)}
    ids_through = {}
    for trajectory, stream in streams:
        is_helpers = stream.get("purpose") == "helper"
        for turn in trajectory.get("turns", ()):
            if turn["id"] in stream["turn_ids"] and (is_helpers or turn["id"] in trajectory.get("untrained", ())):
                assert not any(stream["loss_mask"][turn["start"] : turn["end"]]), "an untrained turn has a mask"
                ids_through[turn["id"]] = stream["token_ids"][: turn["end"]]
    for ids in ids_through.values():
        number = next((number for number, call in unused.items() if call.prompt + call.ids == ids), None)
        assert number is not None, "an untrained turn is not what the engine sampled"
        del unused[number]
        yield number


def assert_rows_exact(log, rows):
    """Each row is a trainer's (prompt, response, mask, logprobs), whose logprobs may have been rounded to float32."""
    for prompt, response, mask, logprobs in rows:
        ids = [*prompt, *response]
        for at in (at for at, is_trained in enumerate(mask) if is_trained):
            position = len(prompt) + at
            assert any(
                call.prompt + call.ids[: n + 1] == ids[: position + 1] and abs(logprob - logprobs[at]) < 1e-6
                for call in log
                for n, logprob in enumerate(call.logprobs)
            ), f"the token at {position} is not one that the engine sampled there"
