"""Runs a framework with a low limit in a Recorder's session, against a policy that never stops calling its tool."""

import asyncio
import os
import sys

framework, url, more_packages = sys.argv[1:]
sys.path.append(more_packages)


def bash(command: str) -> str:
    """Run a command."""
    return f"ran {command}"


async def openai_agents():
    from agents import Agent, Runner, function_tool

    await Runner.run(Agent(name="agent", model="policy", tools=[function_tool(bash)]), "Go.", max_turns=2)


async def langgraph(*middleware, steps=4):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="policy"), [bash], middleware=middleware)
    await agent.ainvoke({"messages": [("user", "Go.")]}, {"recursion_limit": steps})


async def langchain_models():
    from langchain.agents.middleware import ModelCallLimitMiddleware

    await langgraph(ModelCallLimitMiddleware(run_limit=2, exit_behavior="error"), steps=99)


async def langchain_tools():
    from langchain.agents.middleware import ToolCallLimitMiddleware

    await langgraph(ToolCallLimitMiddleware(run_limit=2, exit_behavior="error"), steps=99)


async def pydantic_ai(tool=bash, requests=2):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel

    await Agent(OpenAIChatModel("policy"), tools=[tool]).run("Go.", usage_limits=UsageLimits(request_limit=requests))


async def pydantic_ai_retries():
    from pydantic_ai import ModelRetry

    def bash(command: str) -> str:
        """Run a command."""
        raise ModelRetry("Not that one.")

    await pydantic_ai(bash, requests=99)


async def main():
    from trainer_bridge import Recorder

    async with Recorder.connect(url) as recorder, recorder.session() as session:
        os.environ.update(OPENAI_BASE_URL=session.base_url, OPENAI_API_KEY=session.api_key)
        await globals()[framework]()


asyncio.run(main())
