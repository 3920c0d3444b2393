# GRPO: the model learns from the better of its own answers. Add --model.objective.reward.
model:
  objective:
    class_path: lit_sft.objectives.GRPO
