seed_everything: 42
model:
  name_or_path: model
  adapter: null
  lora:
    rank: 2
    alpha: 4.0
    dropout: 0.0
    targets: all
    use_rslora: false
    use_dora: false
  optimizer: adamw
  learning_rate: 0.002
  weight_decay: 0.0
  lr_schedule: cosine
  warmup_steps: 0
  recompute: auto
  quantization: null
  generation:
    max_new_tokens: 5
    do_sample: false
    temperature: 1.0
    top_k: 0
    top_p: 1.0
    num_beams: 1
    length_penalty: 1.0
    repetition_penalty: 1.0
    no_repeat_ngram_size: 0
data:
  train: train.json
  val: null
  test: train.json
  predict: null
  val_size: 0.0
  max_length: 96
  max_samples: null
  global_batch_size: 3
  micro_batch_size: 8
  columns: null
  instruction: null
  encoding: null
  skip_bad_records: false
checkpoint:
  every_n_train_steps: 2
  every_n_epochs: null
  train_time_interval: null
  monitor: val/rouge-l
  mode: null
  save_top_k: -1
  save_last: true
trainer:
  accelerator: cpu
  max_epochs: 2
