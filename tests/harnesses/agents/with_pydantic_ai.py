import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel


def bash(command: str) -> str:
    """Run a command."""
    return f"ran {command}"


api, task = sys.argv[1:]
model = (OpenAIResponsesModel if api == "responses" else OpenAIChatModel)("policy")
print(Agent(model, instructions="Be brief.", tools=[bash]).run_sync(task).output)
