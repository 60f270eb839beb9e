# Add to your verl command, with the repository's root on the PYTHONPATH:
#
#   actor_rollout_ref.rollout.agent.agent_loop_config_path=examples/calculator/verl.yaml
#   actor_rollout_ref.rollout.agent.default_agent_loop=calculator
#   actor_rollout_ref.rollout.n=8
#   algorithm.adv_estimator=grpo        # tokentape_grpo with trainer.use_v1=false
#
# A dataset row has its messages in `prompt` and the answer in `reward_model.ground_truth`.
- name: calculator
  _target_: trainer_bridge.verl.AgentLoop
  agent: examples.calculator.agent:agent
  session:
    time_limit: 600
