# The use of the latent against perplexity. All trials share their `words` stage.
#
#   lit-ctg sweep --config sweeps/gspt_cvae --data.path DATA
config: gspt_cvae/arxiv
fixed: {stages.decoder.trainer.limit_train_batches: 300}
search:
  stages.decoder.model.fitting.free_nats: {low: 0.0, high: 20.0}
  stages.decoder.model.tuning.learning_rate: {low: 1.0e-4, high: 1.0e-3, log: true}
objectives: {val/own_latent_gain: maximize, val/elbo_perplexity_per_token: minimize}
trials: 20
