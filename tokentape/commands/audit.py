"""`tokentape audit`."""

from typing import Annotated

from typer import Argument, Exit, Option

from tokentape.terminal import progress_bar


def audit(
    store: Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")],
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
    from tokentape.summaries import show_audit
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
