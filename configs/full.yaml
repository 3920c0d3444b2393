# Full fine-tuning: every weight trains. Combines with any strategy; `lit_sft plan` shows which fit.
model:
  finetuning: full
