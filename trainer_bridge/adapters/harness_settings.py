"""What other people's agents have to be told about a session. Most assume a far larger context than a policy has."""

from collections.abc import Collection, Mapping
from typing import Any

_CLAUDE_CODES_LEAST_WINDOW = 65_536
_TERMINUS_FREE_TOKENS = 8000
_OPENCODES_REPLY_TOKENS = 8192


def claude_code_variables(context_length: int | None, users: Mapping[str, str]) -> dict[str, str]:
    """The variables that Claude Code needs, to be laid under the `users` own."""
    variables = {
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": "86400000",  # By default it hangs up after ten minutes, and asks again.
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",  # It then labels its requests for a summary.
    }
    if not context_length or "CLAUDE_CODE_MAX_CONTEXT_TOKENS" in users:
        return variables
    variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(context_length)
    if context_length < _CLAUDE_CODES_LEAST_WINDOW:
        # It keeps some 33,000 tokens free, and so would compact at every turn and give up. This way it waits for a 400.
        variables["CLAUDE_CODE_DISABLE_UNKNOWN_MODEL_WINDOW_ENFORCEMENT"] = "1"
    return variables


def harbor_agent_told(agent: Mapping[str, Any], name: str, options: Collection[str], length: int) -> dict[str, Any]:
    """Add a context's `length` to the fields of a Harbor `agent`, wherever it takes one. The user's own fields win.

    `name` is that of the agent's class, and `options` are the names of its keyword arguments.
    """
    by_option = {
        # LiteLLM takes a model that it doesn't know for one with vision, and one that it is told of for one without.
        "model_info": {"max_input_tokens": length, "supports_vision": True},
        # terminus-2 summarises once so few tokens are free, which in a small context would be at every turn.
        "proactive_summarization_threshold": min(_TERMINUS_FREE_TOKENS, length // 3),
        "context_limit": length,
        "context_window": length,
    }
    kwargs = {option: value for option, value in by_option.items() if option in options}
    variables = {}
    if name == "codex":
        kwargs["config"] = {"model_context_window": length}
    elif name == "opencode":
        provider, _, model = agent["model_name"].partition("/")
        limit = {"context": length, "output": min(_OPENCODES_REPLY_TOKENS, length // 4)}
        kwargs["opencode_config"] = {"provider": {provider: {"models": {model: {"limit": limit}}}}}
    elif name == "claude-code":
        variables = claude_code_variables(length, agent.get("env", {}))
    elif name == "kimi-code":
        variables = {"KIMI_MODEL_MAX_CONTEXT_SIZE": str(length)}
    return _laid_over(agent, {"kwargs": kwargs, "env": variables})


def _laid_over(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **own}
    for name, value in own.items():
        if isinstance(value, Mapping) and isinstance(defaults.get(name), Mapping):
            merged[name] = _laid_over(value, defaults[name])
    return merged
