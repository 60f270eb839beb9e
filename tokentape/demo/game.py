"""The agent: an ordinary loop on the OpenAI SDK, which knows nothing of Tokentape."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionMessageParam

HIGHEST = 20
GUESSES = 3

Referee = Callable[[int], Awaitable[int]]
"""Says by how much a guess is too high. The answer is negative if it is too low."""


class RefereeCrashed(Exception):
    """The environment died, which is no fault of the policy's."""


@asynccontextmanager
async def referee(secret: int, doomed: bool) -> AsyncIterator[Referee]:
    """Run a referee for one game. A `doomed` one dies at the first guess, to show how a crash is isolated."""
    program = Path(__file__).with_name("referee.py")
    pipe = asyncio.subprocess.PIPE
    arguments = [str(secret), "--crash"] if doomed else [str(secret)]
    process = await asyncio.create_subprocess_exec(sys.executable, "-I", program, *arguments, stdin=pipe, stdout=pipe)

    async def judge(guess: int) -> int:
        assert process.stdin and process.stdout
        process.stdin.write(b"%d\n" % guess)
        if answer := await process.stdout.readline():
            return int(answer)
        raise RefereeCrashed(f"the referee died with status {await process.wait()}")

    try:
        yield judge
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
        miss = await judge(guess)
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
