"""Fills Miles's and slime's `Sample`. Its class, and those beside it, are taken from the sample that was passed in."""

import asyncio
import copy
import importlib
import sys
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
import numpy as np

from gateway.templates.files import load_expert_shape
from recorder.errors import TokentapeError
from trainer_bridge.adapters import episodes
from trainer_bridge.adapters.miles_flags import NO_TEACHER_FOR_IMAGES, flag, teacher_urls
from trainer_bridge.adapters.rows import Row, placeholder

Reward = float | dict[str, float]
"""A sample's reward, which is a dict if the trainer was given `--reward-key`."""

_SECONDS_BEFORE_RETRIES = (1, 4, 15)
_PROBE = "Whether 1,024 zebras understood def parse_header(self): or naïve 数据"

_CHECKS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Task[None]] = WeakKeyDictionary()


@dataclass(slots=True)
class Peers:
    """The sessions of one group, or of one evaluation dataset, and the placeholders of those that don't count.

    The trainers' filters and metrics read every sample's reward, so a placeholder carries the mean of the others.
    Waiting for them would hold one of the trainer's slots, which they may need. Instead a placeholder that has been
    handed over is brought up to date as each of them ends, and the trainer reads none before the last has.
    """

    _rewards: dict[int, Mapping[Any, float]] = field(default_factory=dict)
    """By the sample's index, and then by name. A reward that is a plain number has the name None."""
    _sums: defaultdict[str | None, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    """They are exact, so that equal rewards equal their mean."""
    _counts: Counter[str | None] = field(default_factory=Counter)
    _placeholders: dict[int, Any] = field(default_factory=dict)
    _plays: Counter[int] = field(default_factory=Counter)

    def begin(self, index: int, group_size: int) -> int:
        """Count a play of the sample with this `index`, and give its round. The first, 0, has at most `group_size`."""
        if index not in self._plays and len(self._plays) >= group_size:  # A data source of the user's may add samples.
            self._plays[index] = 1
        self._plays[index] += 1
        return self._plays[index] - 1

    def add_reward(self, index: int, reward: Reward) -> None:
        """Note the reward of the session that was played for the sample with this `index`."""
        self._placeholders.pop(index, None)
        self._replace(index, reward if isinstance(reward, dict) else {None: reward})

    def add_placeholder(self, sample: Any) -> None:
        """Keep this sample's reward at the mean of the others."""
        self._placeholders[sample.index] = sample
        self._replace(sample.index, {})

    def _replace(self, index: int, reward: Mapping[Any, float]) -> None:
        for sign, named in ((-1, self._rewards.get(index, {})), (1, reward)):
            for name, value in named.items():
                self._sums[name] += sign * Fraction(value)
                self._counts[name] += sign
        self._rewards[index] = reward
        if means := {name: float(self._sums[name] / count) for name, count in self._counts.items() if count}:
            for sample in self._placeholders.values():
                sample.reward = means.get(None, dict(means))


_EVALUATIONS: dict[str, Peers] = {}


def peers_of(sample: Any, router: str, is_evaluation: bool) -> Peers:
    """The peers of a sample that is about to be played.

    An evaluation's samples name no dataset. But the trainers start them in order, and count each dataset's from 0.
    """
    if not is_evaluation:
        return _group(router, sample.group_index)
    if sample.index == 0 or router not in _EVALUATIONS:
        _EVALUATIONS[router] = Peers()
    return _EVALUATIONS[router]


@lru_cache(maxsize=16_384)  # A trainer doesn't say when it gives a group up, so the oldest are forgotten.
def _group(router: str, group_index: int | None) -> Peers:
    return Peers()


def filled_sample(given: Any, row: Row, status: str, summary: dict[str, Any], has_top_p_sets: bool) -> Any:
    """A copy of the sample that the trainer has `given`, with one row in it and no reward yet."""
    sample = copy.deepcopy(given)
    sample.tokens = row.prompt_ids + row.response_ids
    sample.response_length = len(row.response_mask)
    sample.loss_mask = row.response_mask
    sample.rollout_log_probs = row.logprobs
    experts = row.stream.replay.get("routed_experts")
    sample.rollout_routed_experts = None if experts is None else experts.astype(np.int32)
    if has_top_p_sets:  # Where a set is empty, slime takes the whole vocabulary.
        sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = row.sampling_mask()
    sample.multimodal_inputs = None  # Those of the dataset's row may not be the stream's.
    sample.multimodal_train_inputs = None
    sample.weight_versions = _weight_versions(module_of(given), row)
    sample.status = type(given).Status[status]
    sample.remove_sample = False  # The given sample may be a placeholder that is being played again.
    sample.metadata = {**(sample.metadata or {}), "tokentape": summary}
    return sample


def add_pixels(sample: Any, row: Row, processor: Any) -> None:
    """Give a sample its row's images, and the tensors that the trainer passes to the model. That takes some CPU."""
    if processor is None:
        raise TokentapeError(
            "A session has images, but the trainer has loaded no processor for this model, so there are no pixels to "
            "train on. Its log says why."
        )
    images = row.images()
    sample.multimodal_inputs = {"images": images}
    sample.multimodal_train_inputs = dict(processor.image_processor(images=[images], return_tensors="pt"))


def placeholder_row(args: Any) -> Row:
    """The row of a session that doesn't count, with routed experts if the trainer replays them."""
    if not flag(args, "use_rollout_routing_replay"):
        return placeholder(0)
    if picked := flag(args, "moe_router_topk"):
        return placeholder(0, (args.num_layers, picked))
    return placeholder(0, load_expert_shape(args.hf_checkpoint))  # Only Megatron has that flag.


def shaped_reward(args: Any, reward: float, named: Mapping[str, float]) -> Reward:
    """A reward as the trainer takes it. Given `--reward-key`, that is a dict, which has the `named` rewards too.

    The trained key always has `reward`. So has the evaluation's key, unless a named reward answers to it.
    """
    trained_key = flag(args, "reward_key")
    if not trained_key:
        return reward
    if named.get(trained_key, reward) != reward:
        episodes.warn_once(
            f"--reward-key is {trained_key}, and the agent gave a named reward of that name. What is trained is the "
            "agent's `reward`, which differs. Return the number that is to be trained as `reward`."
        )
    return {flag(args, "eval_reward_key") or trained_key: reward, **named, trained_key: reward}


def counts(sample: Any) -> bool:
    """Whether a sample's reward is compared with those of its group."""
    return sample.status.name != "ABORTED" and not sample.remove_sample


def is_placeholder(sample: Any) -> bool:
    """Whether a sample stands for a session that was left out, and wasn't merely removed by a filter of the user's."""
    return sample.status.name == "ABORTED" or (sample.status.name == "FAILED" and bool(sample.remove_sample))


def rollout_id_of(sample: Any) -> int:
    """What the samples of one session share."""
    rollout_id = getattr(sample, "rollout_id", None)
    return int(sample.index if rollout_id is None else rollout_id)


def module_of(instance: Any) -> Any:
    """The trainer's module in which the class of `instance` is defined."""
    return sys.modules[type(instance).__module__]


def trainer_of(sample: Any) -> str:
    """The package that a sample is from: `miles` or `slime`."""
    return type(sample).__module__.partition(".")[0]


def _weight_versions(types: Any, row: Row) -> list[Any]:
    """A row's versions as strings, or as spans if the trainer's module `types` has them, as in later releases.

    A token that was sampled between two versions counts as the older.
    """
    known = [span for span in row.stream.versions if span.oldest is not None]
    if not hasattr(types, "WeightVersionsPerCall"):
        return [span.oldest for span in known]
    spans = [types.WeightVersionSpan(span.oldest, span.start, span.end) for span in known]
    return [types.WeightVersionsPerCall(spans=[span]) for span in spans]


class _Refused(TokentapeError):
    """The teacher is there, and won't take this request."""


async def check_teachers(args: Any, tokenizer: Any) -> None:
    """Raise if a teacher is away, or has another vocabulary than the student's `tokenizer`. They are asked once."""
    loop = asyncio.get_running_loop()
    if loop not in _CHECKS:
        _CHECKS[loop] = asyncio.create_task(_check_each(teacher_urls(args), tokenizer))
    await asyncio.shield(_CHECKS[loop])


async def add_teacher_logprobs(args: Any, sample: Any) -> None:
    """Fill a sample's `teacher_log_probs`, for each token of its response.

    The trainers ask the teacher in their reward function, which doesn't run for a sample that has the agent's reward.
    So that function is called here, for each sample, and still picks the teacher's address.
    """
    if sample.multimodal_inputs:
        raise TokentapeError(NO_TEACHER_FOR_IMAGES)
    reward_func = importlib.import_module(f"{trainer_of(sample)}.rollout.on_policy_distillation").reward_func
    answer = await _patiently(partial(reward_func, args, sample))
    scored = answer["meta_info"]["input_token_logprobs"][-sample.response_length :]
    if [entry[1] for entry in scored] != sample.tokens[-sample.response_length :]:
        raise TokentapeError("The teacher scored other tokens than it was sent. Check that it doesn't cut its prompts.")
    sample.teacher_log_probs = [float(entry[0]) for entry in scored]


async def _check_each(urls: list[str], tokenizer: Any) -> None:
    """Have each teacher tokenize a text. If its ids mean the same to the student, they decode to that text again."""
    text = _PROBE + (tokenizer.eos_token or "")
    for url in urls:
        try:
            ids = await _patiently(partial(_teachers_ids, url, text))
        except _Refused:
            episodes.warn_once(f"The teacher at {url} takes no text, so its vocabulary can't be checked.")
            continue
        if text not in tokenizer.decode(ids, clean_up_tokenization_spaces=False):
            raise TokentapeError(
                f"The teacher at {url} has another vocabulary. Choose one with the student's tokenizer."
            )


async def _teachers_ids(url: str, text: str) -> list[int]:
    body = {"text": text, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}
    async with aiohttp.request("POST", url, json=body, raise_for_status=True) as response:
        answer = await response.json()
    return [entry[1] for entry in answer["meta_info"]["input_token_logprobs"]]


async def _patiently(ask: Callable[[], Awaitable[Any]]) -> Any:
    """A teacher that is briefly away is asked again. One that refuses isn't."""
    waits = list(_SECONDS_BEFORE_RETRIES)
    while True:
        try:
            return await ask()
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, aiohttp.ClientResponseError) and error.status in (400, 413, 422):
                raise _Refused(
                    f"The teacher refused a stream: {error}. Check that its context holds a whole one."
                ) from error
            if not waits:
                raise TokentapeError(
                    f"The teacher doesn't answer: {type(error).__name__}: {error}. Check that it is running, and that "
                    "its address ends in /generate."
                ) from error
        await asyncio.sleep(waits.pop(0))
