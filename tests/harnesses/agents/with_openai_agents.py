import asyncio
import sys

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI


@function_tool
def bash(command: str) -> str:
    """Run a command."""
    return f"ran {command}"


async def main(api, task):
    model = (OpenAIResponsesModel if api == "responses" else OpenAIChatCompletionsModel)("policy", AsyncOpenAI())
    run = Runner.run_streamed(Agent(name="agent", instructions="Be brief.", model=model, tools=[bash]), task)
    async for _ in run.stream_events():
        pass
    print(run.final_output)


asyncio.run(main(*sys.argv[1:]))
