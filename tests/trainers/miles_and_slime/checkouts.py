"""Makes Miles and slime importable from their checkouts, with the real Megatron parser and a stand-in for SGLang.

SGLang can't be imported without a GPU stack. The drivers reach it over HTTP, so all that they need of it is its flags.
"""

import importlib
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest

from tests.support.models import ROOT

REPOSITORIES = {"miles": "github.com/radixark/miles", "slime": "github.com/THUDM/slime"}


class ServerArgs:
    """The flags of SGLang's that the trainers read, with its names and defaults."""

    @staticmethod
    def add_cli_args(parser):
        for name in ("dp", "pp", "ep", "moe-dp"):
            parser.add_argument(f"--{name}-size", type=int, default=1)
        for name in (
            "enable-dp-attention",
            "enable-deterministic-inference",
            "enable-prefill-only-deterministic-inference",
        ):
            parser.add_argument(f"--{name}", action="store_true")
        for name in ("chat-template", "speculative-algorithm", "cuda-graph-backend-prefill"):
            parser.add_argument(f"--{name}")
        parser.add_argument("--context-length", type=int)


class NoSGLang(MetaPathFinder, Loader):
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "sglang" else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, ServerArgs=ServerArgs)

    def exec_module(self, module):
        pass


def use_checkout(trainer):
    """Put a trainer on the path, or skip the tests that need it."""
    variable = f"{trainer.upper()}_CHECKOUT"
    if not os.environ.get(variable):
        pytest.skip(f"Set {variable} to a checkout of {REPOSITORIES[trainer]}.", allow_module_level=True)
    if os.environ[variable] not in sys.path:
        sys.path += [os.environ[variable], str(ROOT / ".venvs" / "megatron")]
        sys.meta_path.append(NoSGLang())
        # Miles imports one function from the place that it has in Miles's fork of Megatron.
        tokenizers = importlib.import_module("megatron.core.tokenizers.utils.build_tokenizer")
        forks = MagicMock(_vocab_size_with_padding=tokenizers.vocab_size_with_padding)
        sys.modules["megatron.training.tokenizer.tokenizer"] = forks
