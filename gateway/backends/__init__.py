"""Engines behind one small protocol: token ids in, token ids and their logprobs out.

To sample from an engine of your own, subclass `Backend` and give it to `Recorder.embedded` in `own_engines`.
"""

from gateway.backends.base import Backend, EngineInfo, Extras, Generation, Job, OnTokens
from gateway.errors import EngineRefused, EngineUnavailable
from gateway.options import Sampling
from gateway.templates.images.runs import PromptImages
from recorder.turn import VersionSpan

__all__ = [
    "Backend",
    "EngineInfo",
    "EngineRefused",
    "EngineUnavailable",
    "Extras",
    "Generation",
    "Job",
    "OnTokens",
    "PromptImages",
    "Sampling",
    "VersionSpan",
]
