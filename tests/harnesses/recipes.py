"""How each harness is pointed at a session, and kept from reaching anywhere else.

Each command is run by `tokentape run`, through `sh -c`, with a scratch home and nothing else in its environment.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.models import ROOT

NODE = ROOT / ".venvs/npm/node_modules"
PYTHON = ROOT / ".venvs/harnesses/bin"
AGENTS = Path(__file__).with_name("agents")


@dataclass(frozen=True)
class Recipe:
    command: str
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """By their path under the home folder."""
    tool: str = "bash"
    argument: str = "command"
    other_arguments: str = ""
    final_call: str | None = None
    """The command with which this harness's agent has to end."""


def switches(value, prefix, names):
    return {prefix + name: value for name in names.split()}


CODEX_CONFIG = """
model = "policy"
model_provider = "tokentape"
approval_policy = "never"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none" }

[model_providers.tokentape]
name = "Tokentape"
env_key = "OPENAI_API_KEY"
wire_api = "responses"

[features]
plugins = false
remote_plugin = false
apps = false
api_key_model_discovery = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
"""
CODEX = Recipe(
    f'{NODE}/.bin/codex exec --skip-git-repo-check -c model_providers.tokentape.base_url="$OPENAI_BASE_URL" "$TASK"',
    files={".codex/config.toml": CODEX_CONFIG},
    tool="exec_command",
    argument="cmd",
)


# Codex's built-in provider, as Harbor runs it. It tries a WebSocket first, and asks the server to compact.
CODEX_AS_OPENAI = replace(
    CODEX,
    command=f'CODEX_API_KEY="$OPENAI_API_KEY" {NODE}/.bin/codex exec --skip-git-repo-check'
    ' -c model_provider=openai -c openai_base_url="$OPENAI_BASE_URL" -c model_context_window=16000 "$TASK"',
)

CLAUDE_CODE = Recipe(
    f'CLAUDE_CONFIG_DIR="$HOME/.claude" CLAUDE_CODE_TMPDIR="$TMPDIR" {NODE}/@anthropic-ai/claude-code-linux-x64/claude'
    ' --strict-mcp-config --setting-sources user,project --allowedTools Bash --permission-mode dontAsk -p "$TASK"',
    switches("policy", "ANTHROPIC_", "MODEL DEFAULT_HAIKU_MODEL")
    | switches("1", "DISABLE_", "TELEMETRY ERROR_REPORTING AUTOUPDATER")
    | switches("1", "CLAUDE_CODE_DISABLE_", "NONESSENTIAL_TRAFFIC OFFICIAL_MARKETPLACE_AUTOINSTALL"),
    tool="Bash",
)

OPENCODE_PLUGIN = {"dependencies": {"@opencode-ai/plugin": "1.19.5"}}  # It installs this unless it seems to be there.
OPENCODE_CONFIG = {
    "model": "tokentape/policy",
    "provider": {
        "tokentape": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}"},
            "models": {
                "policy": {
                    "limit": {"context": 200_000, "output": 8192},
                    "modalities": {"input": ["text", "image"], "output": ["text"]},
                }
            },
        }
    },
    "enabled_providers": ["tokentape"],
    "autoupdate": False,
    "share": "disabled",
    "lsp": False,
    "formatter": False,
}
OPENCODE = Recipe(
    f'{NODE}/opencode-linux-x64/bin/opencode run "$TASK"',
    {"npm_config_offline": "true", "OPENCODE_PURE": "1"}
    | switches("1", "OPENCODE_DISABLE_", "MODELS_FETCH AUTOUPDATE DEFAULT_PLUGINS LSP_DOWNLOAD")
    | switches("1", "OPENCODE_DISABLE_", "CLAUDE_CODE EXTERNAL_SKILLS"),
    {
        ".config/opencode/opencode.json": json.dumps(OPENCODE_CONFIG),
        ".config/opencode/package.json": json.dumps(OPENCODE_PLUGIN),
        ".config/opencode/package-lock.json": json.dumps({"packages": {"": OPENCODE_PLUGIN}}),
        ".config/opencode/node_modules/.keep": "",
    },
    other_arguments=', "description" : "Run it"',
)


def pi(api):
    provider = {"baseUrl": "URL", "api": api, "apiKey": "OPENAI_API_KEY"}
    provider["models"] = [{"id": "policy", "reasoning": True, "input": ["text", "image"]}]
    settings = {"enableInstallTelemetry": False, "compaction": {"keepRecentTokens": 500}}
    return Recipe(
        'sed -i "s|URL|${OPENAI_BASE_URL%/sessions/*}/v1|" "$HOME/.pi/agent/models.json"'
        f' && {NODE}/.bin/pi --provider tokentape --model policy -p "$TASK"',
        {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"},
        {
            ".pi/agent/models.json": json.dumps({"providers": {"tokentape": provider}}),
            ".pi/agent/settings.json": json.dumps(settings),
        },
    )


MINI_SWE_AGENT = Recipe(
    f'{PYTHON}/mini -y --exit-immediately -m openai/policy -t "$TASK"',
    {"MSWEA_CONFIGURED": "1", "MSWEA_COST_TRACKING": "ignore_errors", "LITELLM_MODE": "PRODUCTION"}
    | switches("True", "LITELLM_LOCAL_", "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS BLOG_POSTS")
    | switches("True", "LITELLM_LOCAL_", "AUTOROUTER_PRESETS POLICY_TEMPLATES"),
    final_call="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
)


def ai_sdk(mode):
    return Recipe(f'node {AGENTS}/with_ai_sdk.mjs {NODE} {mode} "$TASK"')


def library(name, api):
    script = AGENTS / f"with_{name}.py"
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    return Recipe(f'{PYTHON}/python {script} {api} "$TASK"', quiet)


RECIPES = {
    "codex": CODEX,
    "claude-code": CLAUDE_CODE,
    "opencode": OPENCODE,
    "pi-chat": pi("openai-completions"),
    "pi-responses": pi("openai-responses"),
    "mini-swe-agent": MINI_SWE_AGENT,
    "ai-sdk": ai_sdk("generate"),
    "ai-sdk-streaming": ai_sdk("stream"),
    **{
        f"{name}-{api}": library(name, api)
        for name in ("openai_agents", "langchain", "pydantic_ai")
        for api in ("chat", "responses")
    },
}
