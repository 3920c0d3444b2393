seed_everything: 42
model:
  name_or_path: model
  adapter: null
  lora:
    rank: 8
    alpha: 32
    dropout: 0.1
    targets: null
    use_rslora: false
    use_dora: false
    modules_to_save: null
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
  kernels: auto
  revision: null
  finetuning: full
  freeze: '*,!layers.-1.self_attn.o_proj,!model.norm'
  new_tokens: null
data:
  train: train.json
  val: null
  test: train.json
  predict: null
  val_size: 3.0
  max_length: 96
  max_samples: null
  global_batch_size: 6
  micro_batch_size: auto
  columns: null
  instruction: null
  learn: all
  chat_template: null
  thinking: auto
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
