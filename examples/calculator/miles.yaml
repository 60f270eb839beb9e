# docs/guides/trainers.md has the flags that name this file.
tokentape:
  agent: examples.calculator.agent:agent
  session:
    time_limit: 600
