"""`tokentape audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tokentape.terminal import console, counted, progress_bar

if TYPE_CHECKING:
    from trainer_bridge.audit import Audit


def audit(
    store: Annotated[Path, Argument(help="The folder that the gateway recorded into.")],
    model: Annotated[str, Option(help="The weights that were sampled: a Hugging Face name or a folder.")],
    version: Annotated[
        str | None, Option(help="Score only the tokens of this version, whose weights these are.")
    ] = None,
    engine: Annotated[str | None, Option(help="Score on this SGLang or vLLM, and load no weights here.")] = None,
    engine_key: Annotated[str | None, Option(envvar="TOKENTAPE_ENGINE_KEY", help="The engine's API key.")] = None,
    dtype: Annotated[
        str | None, Option(help="What the engine sampled in, if it didn't say. By default the model's own dtype.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="The largest logprob difference to accept. By default it suits the dtype.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu or cuda. By default a GPU, if any.")] = None,
) -> None:
    """Score every trained token again, and compare with the recorded logprob. Exits 1 if they differ."""
    from trainer_bridge.audit import audit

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
            on_progress=advance,
        )
    show_audit(result)
    raise Exit(0 if result.passed else 1)


def show_audit(result: "Audit") -> None:
    """Print how far the logprobs were from the recorded ones, where the worst was, and whether the audit passed."""
    largest_limit, mean_limit = result.limits
    basis = f"for {result.dtype}" if result.tolerance is None else "as given"
    console.print(f"Scored {counted(result.tokens, 'trained token')} again. Difference from the recorded logprobs:")
    console.print(f"  mean     {result.mean:.1e}  (limit {mean_limit:g}, {basis})")
    console.print(f"  largest  {result.largest:.1e}  (limit {largest_limit:g}, {basis})")
    if worst := result.worst:
        console.print(
            f"  worst at session {worst.session_id}, stream {worst.stream}, position {worst.position}: "
            f"id {worst.token_id}, recorded {worst.recorded:.6f}, now {worst.rescored:.6f}"
        )
    if result.skipped_tokens:
        console.print(f"Skipped {counted(result.skipped_tokens, 'token')} whose sampling can't be reproduced here.")
    if result.passed:
        console.print("The audit passed.", style="bold green")
        return
    console.print("The audit failed: the ids are not those sampled from, or the weights differ.", style="bold red")
    if len(result.versions) > 1:
        console.print(f"The store has {len(result.versions)} versions. Pick that of these weights with --version.")
