"""What an export's rows can be. Most formats have one for each stream."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from recorder.errors import TokentapeError
from trainer_bridge.offline.exports.formats import atif, sft, streams, tinker
from trainer_bridge.offline.exports.formats.source import RowSource

RowMaker = Callable[[RowSource], Iterable[dict[str, Any]]]
"""Makes the rows of a session that counts."""

FORMATS: dict[str, RowMaker] = {
    "streams": streams.rows,
    "tinker": tinker.rows,
    "sft": sft.rows,
    "prompt_completion": sft.prompt_completion_rows,
    "atif": atif.rows,
}
"""Only `streams` and `sessions` can be Parquet, in which `rewards`, `turn_rewards`, `sampling` and `metadata` are JSON.

Formats:
    streams: A stream that trains something, with its session's fields, `session_id`, `advantage` and `image_files`. Its
        `turns` have `id`, `start`, `end`, `trained`, `finish_reason` and `reward`. `--text` adds `text`, and
        `--teacher` adds `teacher_logprobs`. Under `reward_to_go`, `advantages` has each token's.
    sessions: A session without its tokens, even an aborted or open one, with why it is `left_out`, and its totals:
        `turns`, `streams`, `trained_tokens`, `longest_stream`, `versions` and `counters`.
    tinker: A datum: `model_input`, and in `loss_fn_inputs` the `target_tokens`, `logprobs` and `advantages`, shifted by
        one. A teacher adds `teacher_logprobs` and `mask`; take both out before `forward_backward`.
    sft: OpenAI's fine-tuning line, with `messages` and `tools`. A reply's `weight` is 1 where the stream trains it,
        unless it has a broken call or one to an unknown tool.
    prompt_completion: One such reply, for TRL's `SFTTrainer`: `prompt`, `completion`, `tools`, `chat_template_kwargs`.
    atif: A Harbor trajectory (ATIF 1.8), with the reward and versions under `extra`. Images are data URLs, so give
        Harbor's validator `--no-validate-images`.
"""
SESSIONS = "sessions"

_FORMATS_WITH = {"text": ["streams"], "reasoning": ["sft", "prompt_completion"], "teacher": ["streams", "tinker"]}


def check_options(format: str, options: Mapping[str, object]) -> None:
    """Raise for an unknown format, and for one of `options` that is set though the format has no room for it."""
    if format not in (*FORMATS, SESSIONS):
        raise TokentapeError(f"There is no format {format!r}. Choose from: {', '.join([*FORMATS, SESSIONS])}.")
    for name, formats in _FORMATS_WITH.items():
        if options[name] and format not in formats:
            raise TokentapeError(f"`{name}` is for the format {' or '.join(formats)}, and not for {format}.")
