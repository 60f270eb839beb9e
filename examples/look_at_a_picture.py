"""An agent that is shown two pictures in turn and names the colour in each, on SmolVLM and the CPU.

python examples/look_at_a_picture.py
tokentape audit pictures --model HuggingFaceTB/SmolVLM-256M-Instruct
tokentape view pictures
"""

import argparse
import asyncio
import base64
import io

import PIL.Image
import PIL.ImageDraw
from openai import AsyncOpenAI

from trainer_bridge import Recorder, collect_groups


def picture_of(colour):
    """A circle, as a message part. The picture is a strip, which SmolVLM reads in 5 tiles where a square takes 17."""
    image = PIL.Image.new("RGB", (512, 128), "white")
    PIL.ImageDraw.Draw(image).circle((256, 64), 56, fill=colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


async def agent(session, colours):
    """The reward is the share of the colours that the model names."""
    messages = []
    named = 0
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for colour in colours:
            question = {"type": "text", "text": "What color is the circle in this picture?"}
            messages.append({"role": "user", "content": [picture_of(colour), question]})
            answer = await client.chat.completions.create(model="policy", messages=messages)
            reply = answer.choices[0].message.content
            messages.append({"role": "assistant", "content": reply})
            print(f"Shown a {colour} circle, it says: {reply.strip()}")
            if colour in reply.lower():
                named += 1
    return named / len(colours)


async def main(model, store):
    sampling = {"temperature": 0.7, "max_tokens": 16}
    async with Recorder.embedded(model, store=store, dtype="float32") as recorder:
        (group,) = await collect_groups(recorder, agent, [["red", "blue"]], group_size=2, sampling=sampling)
    for member in group.members:
        (stream,) = member.trajectory.streams
        runs = " and ".join(f"{image.start} to {image.end}" for image in stream.images)
        print(f"Reward {member.trajectory.reward}: {len(stream.token_ids)} tokens, with the pictures at {runs}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--store", default="pictures")
    given = parser.parse_args()
    asyncio.run(main(given.model, given.store))
