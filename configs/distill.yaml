# Distillation: the model learns a teacher's probabilities. Add --model.objective.teacher.
model:
  objective:
    class_path: lit_sft.objectives.Distill
