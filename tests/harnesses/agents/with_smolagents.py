import sys

from smolagents import CodeAgent, OpenAIModel

(task,) = sys.argv[1:]
print(CodeAgent(tools=[], model=OpenAIModel(model_id="policy")).run(task))
