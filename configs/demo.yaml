# A few minutes on a laptop: a small model, and the bundled model-written headlines.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {targets: all}
  learning_rate: 5.0e-4
  warmup_steps: 2
  generation: {max_new_tokens: 48}
data:
  train: demo://train
  test: demo://test
  val_size: 8
  max_length: 512
  global_batch_size: 8
trainer:
  max_epochs: 3
  log_every_n_steps: 2
