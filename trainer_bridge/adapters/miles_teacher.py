"""On-policy distillation under Miles and slime, from a teacher that SGLang serves.

The trainers ask that teacher in their reward function, which doesn't run for a sample that has the agent's reward. So
that function is called here, for each sample, and still picks the teacher's address.
"""

import asyncio
import importlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp

from recorder.errors import TokentapeError
from trainer_bridge.adapters import episodes
from trainer_bridge.adapters.miles_flags import NO_TEACHER_FOR_IMAGES, teacher_urls
from trainer_bridge.adapters.miles_samples import trainer_of

_SECONDS_BEFORE_RETRIES = (1, 4, 15)
_PROBE = "Whether 1,024 zebras understood def parse_header(self): or naïve 数据"

_CHECKS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Task[None]] = WeakKeyDictionary()


class _Refused(TokentapeError):
    """The teacher is there, and won't take this request."""


async def check_teachers(args: Any, tokenizer: Any) -> None:
    """Raise if a teacher is away, or has another vocabulary than the student's `tokenizer`. They are asked once."""
    loop = asyncio.get_running_loop()
    if loop not in _CHECKS:
        _CHECKS[loop] = asyncio.create_task(_check_each(teacher_urls(args), tokenizer))
    await asyncio.shield(_CHECKS[loop])


async def add_teacher_logprobs(args: Any, sample: Any) -> None:
    """Fill a sample's `teacher_log_probs`, for each token of its response."""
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
