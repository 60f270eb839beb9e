# Add to your Miles or slime command, with the repository's root on the PYTHONPATH:
#
#   --custom-config-path examples/calculator/miles.yaml
#   --custom-generate-function-path trainer_bridge.miles.generate
#   --custom-reward-post-process-path trainer_bridge.miles.post_process_rewards
#   --input-key prompt --label-key label --n-samples-per-prompt 8
#
# Leave out --apply-chat-template. To drop the groups that give no gradient, add:
#
#   --dynamic-sampling-filter-path trainer_bridge.miles.check_reward_spread
tokentape:
  agent: examples.calculator.agent:agent
  session:
    time_limit: 600
