"""Constrained sampling in the embedded engine, by XGrammar as in SGLang and vLLM."""

import json
from collections.abc import Collection
from typing import Any

import torch
import xgrammar
from transformers import PreTrainedTokenizerFast

from gateway.errors import EngineRefused
from gateway.templates.vocabulary import Vocabulary


class Matcher:
    """Follows one reply through a `compiled` grammar. `width` is the number of logits at a position."""

    def __init__(self, compiled: Any, width: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._allowed = xgrammar.allocate_token_bitmask(1, width)

    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        """Copy one position's logits, with minus infinity for each token that the grammar forbids there."""
        self._matcher.fill_next_token_bitmask(self._allowed)
        masked = logits.to("cpu", copy=True)[None]
        xgrammar.apply_token_bitmask_inplace(masked, self._allowed)
        return masked[0].to(logits.device)

    def accept(self, token_id: int) -> None:
        """Move on in the grammar, past the token that was sampled."""
        self._matcher.accept_token(token_id)


class Grammars:
    """Compiles grammars for one vocabulary, and caches them. `width` is the number of logits at a position."""

    def __init__(self, vocabulary: Vocabulary, width: int, stop_ids: Collection[int]) -> None:
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary.tokenizer)
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width, stop_token_ids=list(stop_ids))
        self._compiler = xgrammar.GrammarCompiler(info, cache_limit_bytes=256 << 20)
        self._width = width

    def matcher(self, grammar: dict[str, Any]) -> Matcher:
        """Make the matcher for one reply from an XGrammar structural tag, or raise `EngineRefused`."""
        try:
            return Matcher(self._compiler.compile_structural_tag(json.dumps(grammar)), self._width)
        except (RuntimeError, ValueError) as error:
            raise EngineRefused(f"The grammar doesn't compile: {error}") from error
