import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lit_sft.data.batches.packing import pack
from lit_sft.errors import UserError
from lit_sft.models.trained import TunedWeights
from lit_sft.models.tuning.lora import Lora
from lit_sft.storage.adapter import write_adapter
from tests import quantized, tiny

SAMPLE = tiny.expected("7b")[1][0]
NF4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)


@pytest.mark.parametrize("quantization", [None, "nf4"])
@pytest.mark.parametrize("option", ["use_rslora", "use_dora"])
def test_a_variant_starts_as_the_base_and_computes_what_peft_does(tmp_path, option, quantization):
    lora = Lora(dropout=0, targets="all", **{option: True})
    base = tiny.other("llama", tmp_path / "base", **quantized.WIDE)
    lm = tiny.load(base, lora, quantization=quantization)
    theirs = AutoModelForCausalLM.from_pretrained(
        base, device_map="cpu", **({"quantization_config": NF4} if quantization else {})
    )

    def assert_same_losses():
        ids, start = torch.tensor(SAMPLE.ids), SAMPLE.prompt_length
        logits = theirs.train()(ids[None]).logits[0, start - 1 : -1]
        wanted = torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none")
        torch.testing.assert_close(lm(pack([SAMPLE])), wanted, atol=1e-4, rtol=0)

    assert_same_losses()
    tensors = {name: p.detach() for name, p in tiny.disturb(lm).trainable.items()}
    write_adapter(TunedWeights(lm.tuning, tensors), tmp_path)
    theirs = PeftModel.from_pretrained(theirs, tmp_path)
    assert_same_losses()


def test_a_rank_with_no_record_adds_no_gradient(models):
    lm = tiny.disturb(tiny.load(models["13b"], Lora(targets="all"), quantization="nf4"))
    lm(pack([])).sum().backward()
    assert all(not parameter.grad.any() for parameter in lm.trainable.values())


def test_a_model_with_nothing_to_quantise(tmp_path):
    with pytest.raises(UserError, match="this model has none"):
        tiny.load(tiny.other("gpt2", tmp_path), quantization="nf4")
