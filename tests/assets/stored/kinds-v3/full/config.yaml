# The settings of this run, written by lit_sft. You may edit them.
seed_everything: 42
model:
  name_or_path: model
  objective: null
  adapter: null
  lora:
    rank: 8
    alpha: 32
    dropout: auto
    targets: auto
    use_rslora: false
    use_dora: false
    modules_to_save: null
  optimizer: adamw
  learning_rate: 0.0005
  weight_decay: 0.0
  lr_schedule: cosine
  warmup_steps: 0
  recompute: auto
  quantization: null
  generation:
    max_new_tokens: 6
    do_sample: false
    temperature: 1.0
    top_k: 0
    top_p: 1.0
    num_beams: 1
    length_penalty: 1.0
    repetition_penalty: 1.0
    no_repeat_ngram_size: 0
    json_schema: null
    choices: null
  kernels: auto
  revision: null
  finetuning: full
  freeze:
  - embed_tokens
  - lm_head
  new_tokens: null
  metrics: null
  load_balancing: 0.0
data:
  train: train.json
  val: null
  test: test.json
  predict: null
  forgetting: null
  val_size: 3.0
  max_length: 256
  max_prompt_length: 192
  max_samples: null
  global_batch_size: 4
  micro_batch_size: auto
  columns: null
  instruction: null
  learn: all
  chat_template: null
  thinking: auto
  prerendered: false
  encoding: null
  skip_bad_records: false
  rules_version: 2
checkpoint:
  every_n_train_steps: 2
  every_n_epochs: null
  train_time_interval: null
  monitor: auto
  mode: null
  save_top_k: 3
  save_last: true
trainer:
  accelerator: cpu
  max_steps: 4
  max_epochs: -1
# End of the settings. Their checksum was a653934637c647b1.
