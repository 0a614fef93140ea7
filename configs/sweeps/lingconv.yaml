# The attribute error, over how the generator is fitted and decodes. All trials share quality control's networks.
#
#   lit-ctg sweep --config sweeps/lingconv --data.path DATA
config: lingconv/paraphrase
search:
  stages.generator.model.tuning.learning_rate: [3.0e-4, 1.0e-3]
  stages.generator.model.generation.candidate_temperature: {low: 0.3, high: 1.2}
objectives: {val/attribute_error: minimize}
trials: 20
