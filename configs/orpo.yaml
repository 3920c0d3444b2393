# ORPO: SFT and preference in one run, on pairs. It has no reference model.
model:
  objective:
    class_path: lit_sft.objectives.ORPO
