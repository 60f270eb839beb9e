"""Chooses between the two scorers."""

from contextlib import AbstractContextManager, nullcontext

from gateway.backends.embedded import require_local_extra
from gateway.templates.files import load_weight_facts
from recorder.errors import TokentapeError
from trainer_bridge.audit.engine_scorer import engine_scorer
from trainer_bridge.audit.scorer import Scorer


def open_scorer(
    model: str, device: str | None, engine: str | None, engine_key: str | None
) -> AbstractContextManager[Scorer]:
    """Score on `engine`, which serves `model`. Without an engine, load the model's weights onto `device`."""
    if engine:
        _, vocabulary_size = load_weight_facts(model)
        if not vocabulary_size:  # An id beyond the vocabulary would take an SGLang server down.
            raise TokentapeError(f"The model {model!r} has no config.json that gives its vocab_size.")
        return engine_scorer(engine, engine_key, vocabulary_size)
    require_local_extra("Scoring without an engine")
    from trainer_bridge.audit.local_scorer import local_scorer

    return nullcontext(local_scorer(model, device))
