# Direct preference optimisation, on pairs of a chosen and a rejected answer. Run it after SFT.
model:
  objective:
    class_path: lit_sft.objectives.DPO
