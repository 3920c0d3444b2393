# A few minutes on a laptop: a small model, and the bundled model-written headlines.
# The test data is demo://test. If you change the training data, name your own test data.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo://train
trainer:
  max_epochs: 3
