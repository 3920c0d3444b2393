# KTO: preference training on answers that are each rated as good or bad. Run it after SFT.
model:
  objective:
    class_path: lit_sft.objectives.KTO
