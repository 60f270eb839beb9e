"""The agent: an ordinary loop on the OpenAI SDK, which knows nothing of Tokentape."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionMessageParam

HIGHEST = 20
GUESSES = 3


class RefereeCrashed(Exception):
    """The environment died, which is no fault of the policy's."""


class Referee:
    """The agent's link to the process that knows the secret number."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def miss(self, guess: int) -> int:
        """Ask by how much a guess is too high. The answer is negative if it is too low."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"%d\n" % guess)
        answer = await self._process.stdout.readline()
        if not answer:
            raise RefereeCrashed(f"the referee died with status {await self._process.wait()}")
        return int(answer)


@asynccontextmanager
async def referee(secret: int, doomed: bool) -> AsyncIterator[Referee]:
    """Run a referee for one game. A `doomed` one dies at the first guess, to show how a crash is isolated."""
    program = Path(__file__).with_name("referee.py")
    pipe = asyncio.subprocess.PIPE
    arguments = [str(secret), "--crash"] if doomed else [str(secret)]
    process = await asyncio.create_subprocess_exec(sys.executable, "-I", program, *arguments, stdin=pipe, stdout=pipe)
    try:
        yield Referee(process)
    finally:
        await process.communicate(b"")


async def play(client: AsyncOpenAI, judge: Referee) -> float:
    """Play one game, and return its reward: 1 for the secret number, and less the further off the best guess was."""
    messages: list[ChatCompletionMessageParam] = [
        {"role": "system", "content": "You are playing a guessing game. Answer with one number."},
        {"role": "user", "content": f"Pick a number between 1 and {HIGHEST}. Which number do you pick?"},
    ]
    best = HIGHEST
    for _ in range(GUESSES):
        reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=24)
        text = reply.choices[0].message.content or ""
        numbers = re.findall(r"\d{1,3}", text)
        guess = int(numbers[-1]) if numbers else -HIGHEST  # Having no number is as bad as the worst guess.
        miss = await judge.miss(guess)
        best = min(best, abs(miss))
        if miss == 0:
            break
        if not numbers:
            hint = "That is not a number"
        elif miss > 0:
            hint = "Too high"
        else:
            hint = "Too low"
        messages.append({"role": "assistant", "content": text})
        messages.append({"role": "user", "content": f"{hint}. Pick another."})
    return round(1 - best / HIGHEST, 2)
