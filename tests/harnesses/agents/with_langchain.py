import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def bash(command: str) -> str:
    """Run a command."""
    return f"ran {command}"


api, task = sys.argv[1:]
model = ChatOpenAI(model="policy", use_responses_api=api == "responses", streaming=True)
state = create_agent(model, [bash], system_prompt="Be brief.").invoke({"messages": [("user", task)]})
print(state["messages"][-1].text)
