# docs/guides/trainers.md has the settings that name this file.
# A dataset row has its messages in `prompt` and the answer in `reward_model.ground_truth`.
- name: calculator
  _target_: trainer_bridge.verl.AgentLoop
  agent: examples.calculator.agent:agent
  session:
    time_limit: 600
