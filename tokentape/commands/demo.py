"""`tokentape demo`."""

import asyncio
import logging
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from recorder.errors import TokentapeError


def demo(
    folder: Annotated[Path, Option(help="Each run makes a folder of its own in here.")] = Path("tokentape-demo"),
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Record a small real model playing a game, audit the recording, and export its GRPO groups."""
    if not all(map(find_spec, ("openai", "torch", "transformers"))):
        raise TokentapeError("The demo needs openai, torch and transformers: pip install 'tokentape[local]'")
    from tokentape.demo.tour import tour

    logging.getLogger("tokentape").setLevel(logging.WARNING)

    passed = asyncio.run(tour(model, folder / time.strftime("%Y%m%d-%H%M%S")))
    raise Exit(0 if passed else 1)
