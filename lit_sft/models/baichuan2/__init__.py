"""Baichuan2, registered with transformers' Auto classes so that its own Python never runs."""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lit_sft.models.baichuan2.model import BaichuanConfig, BaichuanForCausalLM
from lit_sft.models.baichuan2.tokenizer import BaichuanTokenizer

__all__ = ["BaichuanConfig", "BaichuanForCausalLM", "BaichuanTokenizer"]

AutoConfig.register(BaichuanConfig.model_type, BaichuanConfig, exist_ok=True)
AutoModelForCausalLM.register(BaichuanConfig, BaichuanForCausalLM, exist_ok=True)
AutoTokenizer.register(BaichuanConfig, BaichuanTokenizer, exist_ok=True)
