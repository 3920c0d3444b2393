# QLoRA: the frozen layers in 4 bits, for one GPU or DDP. Needs pip install 'lit_sft[qlora]'.
model:
  quantization: nf4
