"""What is the same for an episode under every trainer: its task, its options, its gateway, and what stops the run."""

import base64
import hashlib
import io
import json
import logging
import os
import secrets
import socket
import sys
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import PIL.Image

from gateway.settings import STORE
from recorder.errors import TokentapeError
from recorder.terms import Split
from recorder.trajectory import Trajectory
from trainer_bridge.adapters.rows import Row, why_no_rows
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.runner import Agent, FailuresInARow, run_agent

log = logging.getLogger("tokentape")

RUN_ID = secrets.token_hex(6)
"""Goes into the name of a group that its trainer numbers, since the next run into the same store counts alike."""

_OPENING_CHARACTERS = 60

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "max_tokens", "stop", "stop_token_ids")
_NEUTRAL_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
# These shape an engine's answer and not what it samples. The gateway always gets logprobs, and decodes for itself.
_OUTPUT_ONLY = ("logprobs", "skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens")

_LARGEST_LOSS = 0.1
_FEWEST_SESSIONS = 16  # So that one session with a sub-agent, at the very start, doesn't stop the run.

_FAILURES: WeakKeyDictionary[Recorder, FailuresInARow] = WeakKeyDictionary()
_LOSSES: WeakKeyDictionary[Recorder, dict[str, float]] = WeakKeyDictionary()


async def play(
    recorder: Recorder, agent: Agent, task: dict[str, Any], options: Mapping[str, Any], max_failures: int
) -> Trajectory:
    """Run the agent in a session with these `options`. Whatever this raises is to stop the trainer's run.

    It raises once `max_failures` sessions in a row have given the trainer nothing.
    """
    failures = _FAILURES.setdefault(recorder, FailuresInARow(max_failures, why_no_rows))
    failures.limit = max_failures
    return await failures.count(partial(run_agent, recorder, agent, task, **options))


def limit_lost_streams(recorder: Recorder, session: Trajectory, rows: list[Row], cause: str, remedy: str) -> None:
    """Stop a run whose trainer takes one row of each session, once that loses a tenth of the trainable tokens.

    Args:
        recorder: Stands for the run.
        session: A finished session.
        rows: What the trainer is given of it.
        cause: The trainer or the setting that takes no more.
        remedy: How to train every stream, as a sentence without its full stop.
    """
    trainable = sum(int(stream.loss_mask.sum()) for stream in session.streams)
    if not (rows and trainable):
        return
    so_far = _LOSSES.setdefault(recorder, {"sessions": 0, "lost": 0})
    so_far["sessions"] += 1
    so_far["lost"] += 1 - sum(rows[0].response_mask) / trainable
    problem = f"Only the largest stream of each session is trained, because of {cause}."
    if so_far["lost"] > _LARGEST_LOSS * max(so_far["sessions"], _FEWEST_SESSIONS):
        raise TokentapeError(
            f"{problem} That has lost {so_far['lost'] / so_far['sessions']:.0%} of their trainable tokens, so the run "
            f"is stopped. {remedy}. To accept the loss, set largest_stream_only."
        )
    if so_far["lost"]:
        warn_once(f"{problem} The run stops if that loses over {_LARGEST_LOSS:.0%} of the trainable tokens. {remedy}.")


def session_options(
    task: Mapping[str, Any],
    from_trainer: Mapping[str, Any],
    from_user: Mapping[str, Any],
    sampling: Mapping[str, Any],
    is_evaluation: bool = False,
) -> dict[str, Any]:
    """Put together the arguments of `Recorder.session` for an episode under a trainer.

    The clock is the agent's unless the user says otherwise, since a trainer holds calls without telling the gateway.

    Args:
        task: What `task_of` gave.
        from_trainer: What follows from the trainer's settings, such as its token limits and the `group`. Give a
            `group_size` only if all the members go through this gateway, and no later session gets the same name.
        from_user: The user's own arguments, which win over those.
        sampling: The trainer's sampling parameters, which win over all.
        is_evaluation: Whether the session only measures the policy.
    """
    refuse_estimator(from_user.get("estimator"))
    options = {"clock": "agent", "task": _name_of(task), "split": Split.EVAL if is_evaluation else Split.TRAIN}
    options |= only_those_set(from_trainer)
    if "group" in from_user or from_user.get("retry"):  # No trainer would send the retry whose place is kept.
        options.pop("group_size", None)
    return _with_sampling({**options, **from_user}, sampling)


def _with_sampling(options: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a trainer's sampling `params` over a session's `options`. One that a session can't honour is refused."""
    sampling = dict(options.get("sampling", {}))
    allow = set(options.get("allow", ()))
    for name, value in params.items():
        if value is None or value == [] or name in _OUTPUT_ONLY or _NEUTRAL_PENALTIES.get(name) == value:
            continue
        if name in _SAME_NAME:
            sampling[name] = value
        elif name == "max_new_tokens":
            sampling["max_tokens"] = value
        elif name in _NEUTRAL_PENALTIES:
            sampling[name] = value
            allow.add("penalties")
        else:
            raise TokentapeError(f"The trainer samples with {name}={value!r}, which a session can't honour. Unset it.")
    combined = {**options, "sampling": sampling}
    if allow:
        combined["allow"] = sorted(allow)
    return combined


def credits_turns(estimator: str | None) -> bool:
    """Whether one of TRL's trainers has been asked for `reward_to_go`. No other estimator replaces TRL's own."""
    if estimator not in (None, "reward_to_go"):
        raise TokentapeError(f"TRL can't take the estimator {estimator}. Choose reward_to_go, or none for TRL's own.")
    return bool(estimator)


def refuse_estimator(name: str | None) -> None:
    """Raise if an estimator was named where the trainer would ignore it."""
    if name:
        raise TokentapeError(
            f"The estimator {name} can't be set here. Miles has one advantage for each row, and can't take "
            "reward_to_go. Under TRL, give it beside the agent; under verl, set "
            "algorithm.adv_estimator=tokentape_reward_to_go; under slime, "
            "--custom-advantage-function-path trainer_bridge.miles.reward_to_go"
        )


@cache
def warn_once(message: str) -> None:
    """Log a warning that would otherwise come with every episode."""
    log.warning(message)


def only_those_set(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what a trainer has unset, empty or off, which would erase the gateway's `--session-defaults`."""
    return {name: value for name, value in settings.items() if value}


def start_gateway(from_trainer: Mapping[str, Any], nodes: int, flags: Mapping[str, Any]) -> Recorder:
    """Embed a gateway. The user's `flags` win over those that follow from the trainer's settings.

    A store is for one host, while the working directory of a cluster's job is usually shared. So each host gets its
    own, if the run has several `nodes` or its Ray cluster has.
    """
    settings = {**only_those_set(from_trainer), **flags}
    ray = sys.modules.get("ray")
    if nodes > 1 or (ray and ray.is_initialized() and sum(node["Alive"] for node in ray.nodes()) > 1):
        settings["store"] = Path(flags.get("store", STORE)) / socket.gethostname()
    return Recorder.embedded(**settings)


def task_of(prompt: Any, label: Any, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Put a dataset's row into one shape, so that an agent runs unchanged under each trainer.

    The `prompt` is a list of messages, or a text, which becomes the user's message. Its images become data URLs.
    """
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = [dict(message) for message in prompt]
    for message in messages:
        if not isinstance(message.get("content"), str | None):
            message["content"] = list(map(_for_chat_completions, message["content"]))
    return {"prompt": messages, "label": label, "metadata": dict(metadata or {})}


def _name_of(task: Mapping[str, Any]) -> str:
    """The start of a task's last message, and a digest of all of it.

    The trainers' own numbers won't do, since they count draws from the dataset and not its rows.
    """
    digest = hashlib.blake2b(json.dumps(task, default=str).encode(), digest_size=6).hexdigest()
    text = text_of(task["prompt"][-1]) if task["prompt"] else ""
    return " ".join([*text[:_OPENING_CHARACTERS].split(), f"#{digest}"])


def text_of(message: Mapping[str, Any]) -> str:
    """The text of a message whose content is a string, a list of parts or nothing."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part.get("text") or "" for part in content)


def _for_chat_completions(part: Mapping[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    if kind in ("video", "audio"):
        raise TokentapeError(f"A prompt in the dataset has a part of type {kind!r}. Only text and images are recorded.")
    if kind != "image":
        return dict(part)
    return {"type": "image_url", "image_url": {"url": _data_url(part)}}


def _data_url(part: Mapping[str, Any]) -> str:
    """The `bytes` and `path` of a part are those of an image column of `datasets`. Its `image` is the trainers' own."""
    source = part.get("bytes") or part.get("image") or part.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return source
    try:
        file = _file(source)
        media_type = PIL.Image.open(io.BytesIO(file)).get_format_mimetype()
    except OSError as error:
        raise TokentapeError(f"An image in the dataset can't be read: {str(error)[:300]}") from error
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _file(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, PIL.Image.Image):
        file = io.BytesIO()
        source.convert("RGBA" if source.has_transparency_data else "RGB").save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(source, str | os.PathLike) and not str(source).startswith(("http://", "https://")):
        return Path(str(source).removeprefix("file://")).read_bytes()
    raise TokentapeError(
        f"An image in the dataset is {repr(source)[:100]}. Give its bytes, a Pillow image, a data URL or a file's "
        "path. Nothing is downloaded."
    )
