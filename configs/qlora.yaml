# QLoRA: the frozen layers and experts in 4 bits. Needs pip install 'lit_sft[qlora]'.
model:
  quantization: nf4
