# GRPO: the model samples answers, and learns from their rewards. Add --model.objective.reward.
model:
  objective:
    class_path: lit_sft.objectives.GRPO
