# Control against perplexity, over how the last critic is fitted and decodes. All trials share their rollouts.
#
#   lit-ctg sweep --config sweeps/critic --data.path DATA
config: critic/sentiment
search:
  stages.critic.model.fitting.reward_bar: [0.8, 0.88, 0.94]
  stages.critic.model.generation.exponent: {low: 4.0, high: 20.0}
  stages.critic.model.generation.max_boost: {low: 3.0, high: 9.0}
objectives: {val/training_scorer: maximize, val/perplexity: minimize}
trials: 20
