import sys

from langchain.agents import create_agent
from langchain.agents.middleware import ClearToolUsesEdit, ContextEditingMiddleware
from langchain_openai import ChatOpenAI


def bash(command: str) -> str:
    """Run a command."""
    return f"ran {command}"


api, task = sys.argv[1:]
model = ChatOpenAI(model="policy", use_responses_api=api == "responses", streaming=True)
middleware = [ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=0, keep=3)])] if api == "eliding" else []
agent = create_agent(model, [bash], system_prompt="Be brief.", middleware=middleware)
state = agent.invoke({"messages": [("user", task)]})
print(state["messages"][-1].text)
