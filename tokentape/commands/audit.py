"""`tokentape audit`."""

import sys
import traceback
from typing import Annotated

from typer import Argument, Exit, Option

from recorder.errors import TokentapeError
from tokentape.terminal import progress_bar

_COULD_NOT_RUN = 3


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
