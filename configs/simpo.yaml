# SimPO: preference training on pairs, with no reference model. Run it after SFT.
model:
  objective:
    class_path: lit_sft.objectives.SimPO
