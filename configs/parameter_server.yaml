# A parameter server: the first device collects the gradients, and sends out the new weights.
trainer:
  strategy:
    class_path: lit_sft.parallel.ParameterServer
