# PPO's reward, less the price of its KL. A trial that trails after an epoch is pruned.
#
#   lit-ctg sweep --config sweeps/ppo --data.path DATA
config: critic/ppo
search:
  model.fitting.learning_rate: {low: 1.0e-4, high: 1.0e-3, log: true}
  model.fitting.kl_target: {low: 4.0, high: 16.0}
objectives: {val/loss: minimize}
trials: 20
