"""`python -m tests.stores.write` makes the store and exports of a new format version. They are never changed."""

import asyncio
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from recorder import read_trajectories
from recorder.encoding import trajectory_json
from recorder.store.schema import FORMAT_VERSION
from tests.support.models import QWEN_SPLIT, add_tokens, byte_level_tokenizer, chat_model, write_model
from tests.support.rig import running_rig, user
from tests.support.stores import record_a_group
from trainer_bridge import export

NOT_KEPT = ("*.lock", "*.stopping", "*-shm", "*-wal", "reserve-*")
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_model(folder):
    tokenizer = byte_level_tokenizer({bytes([byte]): byte for byte in range(256)}, [], QWEN_SPLIT)
    add_tokens(tokenizer, ["<|im_start|>", "<|im_end|>", "<|spare|>"])  # A kept set names the id after each.
    (folder / "template").write_text(TEMPLATE)
    write_model(folder, tokenizer, folder / "template", eos_token="<|im_end|>")
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 2, "num_experts_per_tok": 1}))
    return chat_model(folder)


async def write(folder, scratch):
    async with running_rig(scratch / "tape", tiny_model(scratch), labels={"rack": "7"}) as rig:
        await record_a_group(rig)
        replayed = await rig.session(id="replayed", routed_experts=True, kept_tokens=True, sampling={"top_k": 2})
        rig.engine.say("Kept.", kept=True, versions=[], experts=lambda *ids: np.ones((sum(map(len, ids)) - 1, 2, 1)))
        await replayed.chat([user("é 🦜")])
        await replayed.finish(reward=-0.5, hit_limit=True, reason="time_limit")
        unfinished = await rig.session(
            id="open", task="t1", clock="agent", idle_timeout=1e12, metadata={"task": [1, None]}
        )
        await unfinished.chat([user("Hello.")])
    shutil.copytree(scratch / "tape", folder / "tape", ignore=shutil.ignore_patterns(*NOT_KEPT))
    for ending in ("parquet", "jsonl"):
        export(scratch / "tape", folder / f"rows.{ending}")
    (folder / "trajectories.jsonl").write_bytes(b"\n".join(map(trajectory_json, read_trajectories(scratch / "tape"))))
    (folder / "session-key").write_text(unfinished.key)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(write(Path(__file__).with_name(f"format-{FORMAT_VERSION}"), Path(name)))
