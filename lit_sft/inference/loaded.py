"""Loading a frozen model on a single device: for `chat`, `serve`, `Assistant` or a teacher."""

import torch

from lit_sft import gpus
from lit_sft.device_memory import USABLE, free_memory
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.inference.engine.base import Capacity
from lit_sft.inference.engine.decode_check import choose_decoding
from lit_sft.inference.model_source import ModelSource
from lit_sft.inference.variant import Variant
from lit_sft.models import anatomy, build, served_adapters
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation
from lit_sft.models.precision import default_device, dtype_for_model
from lit_sft.models.pretrained.source import context_length
from lit_sft.models.tuning.full import Full


class LoadedModel:
    """A model on one device. Its `variants` are the model itself, and then any named adapters."""

    def __init__(
        self,
        origin: ModelSource,
        device: str | None = None,
        precision: str | None = None,
        rows: int | None = None,
    ) -> None:
        """`rows` is the most requests to generate together. The default depends on the device."""
        self.device = _checked_device(device)
        self.variants = Variant.all_of(origin)
        if precision is None and self.device.type != "cpu":  # a CPU's default is fp32
            precision = origin.settings.precision
        dtype = dtype_for_model(origin.source, precision, self.device.type)
        self.lm = lm = load(origin, self.device, dtype)

        self.context = context_length(lm.config)
        token_bytes = anatomy.CacheSize.of(lm).token_bytes
        spare = USABLE * free_memory(self.device, processes=1)
        self.capacity = Capacity.within(spare, token_bytes, self.device.type == "cuda", rows)

    def compile(self) -> None:
        """Compile the decoding step now, and not in the middle of an answer."""
        choose_decoding(self.lm, self.device)

    def new_engine(self, settings: Generation) -> Engine:
        return engine_class(self.lm, settings)(self.lm, self.device, self.capacity)


def build_frozen(origin: ModelSource, dtype: torch.dtype, preview: bool = False) -> CausalLM:
    """Build on the meta device. `preview` leaves an untuned model's weights unopened."""
    source, trained, quantization = origin.source, origin.trained, origin.settings.quantization
    if trained:
        return build.build_tuned(source, trained, dtype, quantization, origin.kernels)
    with_experts = all(each.quantizes_experts for each in origin.adapters)
    spec = build.ModelSpec(source, Full(), (), quantization, origin.kernels, with_experts)
    return build.build_model(spec, dtype=dtype, trains=False, preview=preview)


def load(origin: ModelSource, device: torch.device, dtype: torch.dtype) -> CausalLM:
    source, trained = origin.source, origin.trained
    # The adapters come first, because reading them is quick and may refuse one.
    adapters = [
        served_adapters.read_updates(source, each.trained, each.name)
        for each in origin.adapters
        if each.trained
    ]
    lm = build_frozen(origin, dtype)
    build.choose_kernels(lm, device)
    served_adapters.add_adapters(lm, adapters, device)
    build.load_model(lm, device, trained.tensors if trained else {})
    served_adapters.merge_if_lossless(lm)
    build.set_recompute(lm, "none")  # this also sets up MLP tiling for long prompts
    return lm.eval()


def _checked_device(name: str | None) -> torch.device:
    device = torch.device(name or default_device())
    if name is None:
        gpus.warn_about_unused_gpus()
    if device.type == "cuda":
        gpus.check_driver()
        gpus.check_architectures([device])
    return device
