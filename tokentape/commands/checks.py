"""The commands that look for wrong tokens: `check` before a run, and `audit` after it."""

import asyncio
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from recorder.errors import TokentapeError
from tokentape.commands import EngineKey, Store
from tokentape.terminal import progress_bar

if TYPE_CHECKING:
    from gateway.check import Fact
    from gateway.templates.checks import Finding
    from gateway.templates.model import ChatModel

_ENGINE_TIMEOUT_SECONDS = 120
_COULD_NOT_RUN = 3


def check(
    model: Annotated[str, Option(help="A Hugging Face name or a folder, for the tokenizer and chat template.")],
    engine: Annotated[str | None, Option(help="The URL of SGLang, vLLM or a router, to check that too.")] = None,
    backend: Annotated[str | None, Option(help="sglang or vllm. By default the engine is asked.")] = None,
    engine_key: EngineKey = None,
    family: Annotated[str | None, Option(help="The model's family, or module:attribute for your own.")] = None,
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use instead of the model's template.")] = None,
) -> None:
    """Check a model, and its engine, before spending GPU hours on them. Exits 1 if anything fails."""
    from gateway.templates.checks import check_template, compare_with_transformers
    from gateway.templates.files import load_model_files
    from gateway.templates.model import ChatModel
    from tokentape.summaries import show_check

    loaded = ChatModel(load_model_files(model, chat_template), family)
    findings = [*check_template(loaded), compare_with_transformers(loaded, chat_template)]
    facts: list[Fact] = []
    if engine:
        engine_findings, facts = asyncio.run(_engine_findings(loaded, engine, backend, engine_key))
        findings += engine_findings
    show_check(findings, facts)
    if any(finding.status == "failed" for finding in findings):
        raise Exit(1)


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


def audit(
    store: Store,
    model: Annotated[str, Option(help="The weights that were sampled: a Hugging Face name or a folder.")],
    version: Annotated[
        str | None, Option(help="Score only the tokens of this version, whose weights these are.")
    ] = None,
    engine: Annotated[str | None, Option(help="Score on this SGLang or vLLM, and load no weights here.")] = None,
    engine_key: EngineKey = None,
    dtype: Annotated[
        str | None, Option(help="What the engine sampled in, if it didn't say. By default the model's own dtype.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="The largest logprob difference to accept. By default it suits the dtype.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu or cuda. By default a GPU, if any.")] = None,
    family: Annotated[str | None, Option(help="The gateway's --family, if that was one of your own.")] = None,
) -> None:
    """Check every id, and score every trained token again. Exits 1 if the recording differs, and 3 if it can't tell."""
    from tokentape.summaries import show_audit
    from trainer_bridge.audit import audit

    try:
        with progress_bar("Auditing sessions") as advance:
            result = audit(
                store,
                model,
                version=version,
                engine=engine,
                engine_key=engine_key,
                dtype=dtype,
                tolerance=tolerance,
                device=device,
                family=family,
                on_progress=advance,
            )
    except Exception as error:  # Python's own status for an exception is 1, which would say that the audit failed.
        if not isinstance(error, TokentapeError | MemoryError):
            traceback.print_exc()
        notes = getattr(error, "__notes__", [])
        print("Error: The audit couldn't run.", str(error) or "It is out of memory.", *notes, file=sys.stderr)
        raise Exit(_COULD_NOT_RUN) from None
    show_audit(result)
    raise Exit(0 if result.passed else 1)
