import sys

from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent

kind, task = sys.argv[1:]
agent = {"code": CodeAgent, "tools": ToolCallingAgent}[kind]
print(agent(tools=[], model=OpenAIModel(model_id="policy")).run(task))
