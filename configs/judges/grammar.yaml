# The classifier behind the `grammar` metric, trained on CoLA (Warstadt, Singh and Bowman 2019).
#
#   lit-ctg fit --config judges/grammar --data.path COLA
#   lit-ctg evaluate ... --metrics grammar --grammar_model runs/judges-grammar/model
model:
  class_path: lit_ctg.training.classifiers.TextClassifier
  init_args:
    backbone: FacebookAI/roberta-base
    label: acceptable
data:
  class_path: lit_ctg.data.labelled.ClassifierTexts
  init_args: {max_tokens: 64, batch_size: 32, eval_texts: 2000}
trainer:
  max_epochs: 2
  gradient_clip_val: 1
