"""`tokentape check`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Exit, Option

from recorder.errors import TokentapeError
from tokentape.terminal import console

if TYPE_CHECKING:
    from gateway.check import Fact
    from gateway.templates.checks import Finding
    from gateway.templates.model import ChatModel

_STYLES = {"ok": "", "skipped": "dim", "failed": "bold red"}
_ENGINE_TIMEOUT_SECONDS = 120


def check(
    model: Annotated[str, Option(help="A Hugging Face name or a folder, for the tokenizer and chat template.")],
    engine: Annotated[str | None, Option(help="The URL of SGLang, vLLM or a router, to check that too.")] = None,
    backend: Annotated[str | None, Option(help="sglang or vllm. By default the engine is asked.")] = None,
    engine_key: Annotated[str | None, Option(envvar="TOKENTAPE_ENGINE_KEY", help="The engine's API key.")] = None,
    family: Annotated[str | None, Option(help="The model's family, or module:attribute for your own.")] = None,
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use instead of the model's template.")] = None,
) -> None:
    """Check a model, and its engine, before spending GPU hours on them. Exits 1 if anything fails."""
    from gateway.templates.checks import check_template, compare_with_transformers
    from gateway.templates.files import load_model_files
    from gateway.templates.model import ChatModel

    loaded = ChatModel(load_model_files(model, chat_template), family)
    findings = [*check_template(loaded), compare_with_transformers(loaded, chat_template)]
    facts: list[Fact] = []
    if engine:
        engine_findings, facts = asyncio.run(_engine_findings(loaded, engine, backend, engine_key))
        findings += engine_findings
    table = Table("Check", "Result", "Detail")
    table.columns[0].no_wrap = True
    table.columns[2].overflow = "fold"
    for finding in findings:
        table.add_row(finding.check, finding.status, finding.detail, style=_STYLES[finding.status])
    console.print(table)
    if facts:
        _show_deployment(facts)
    if any(finding.status == "failed" for finding in findings):
        raise Exit(1)


def _show_deployment(facts: list["Fact"]) -> None:
    """These fail no check, since a run may need none of what is missing."""
    table = Table("Deployment", "Found, and what to do", box=None)
    table.columns[0].no_wrap = True
    table.columns[1].overflow = "fold"
    for fact in facts:
        table.add_row(fact.topic, fact.found)
        if fact.remedy:
            table.add_row("", fact.remedy, style="yellow")
    console.print()
    console.print(table)


async def _engine_findings(
    model: "ChatModel", url: str, kind: str | None, key: str | None
) -> tuple[list["Finding"], list["Fact"]]:
    from gateway.backends.connect import connect
    from gateway.check import check_engine
    from gateway.errors import SetupError
    from gateway.templates.checks import Finding

    try:
        backend = await connect(url, kind, _ENGINE_TIMEOUT_SECONDS, key)
        try:
            return await check_engine(model, backend)
        finally:
            await backend.close()
    except SetupError as error:
        return [Finding("engine", "failed", str(error))], []
    except TokentapeError as error:
        detail = f"{str(error).rstrip('.')}. Check that --engine is up at that address."
        return [Finding("engine", "failed", detail)], []
