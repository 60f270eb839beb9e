"""Tasks that a very small model can learn in ten steps: remember a word for a turn, or repeat it, and be brief."""

import re

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

TRAINING_WORDS = """
apple river candle tiger window garden pencil mirror forest button rocket pillow bridge lemon castle spider
guitar island ladder monkey carpet dragon bottle flower hammer kitten engine orange planet rabbit
"""
HELD_OUT_WORDS = """
anchor basket cookie desert feather glove helmet jacket lantern magnet needle ocean pepper saddle tomato
violin
"""
SAMPLING = {"temperature": 1.0, "max_tokens": 10}
HTTP = DefaultAsyncHttpxClient(trust_env=False)  # Shared, since making one takes longer than a turn.


async def agent(session, word):
    return await play(session, word, [f"The password is {word}. Remember it.", "What is the password?"])


async def echo(session, word):
    return await play(session, word, [f"Repeat this word: {word}"])


async def play(session, word, texts):
    """The reward is 1 for saying the word again, in a last reply that ends within the limit."""
    client = AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, http_client=HTTP)
    messages = [{"role": "system", "content": "Be brief."}]
    for text in texts:
        messages.append({"role": "user", "content": text})
        reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0]
        messages.append({"role": "assistant", "content": reply.message.content})
    return float(reply.finish_reason == "stop" and word in re.findall(r"[a-z]+", reply.message.content.lower()))
