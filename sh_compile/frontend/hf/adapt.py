"""Make a model ready for capture. Only a weight-sharing copy is changed, never the user's model."""

import contextlib
import copy
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ...errors import UnsupportedModelError
from ...generation.params import NO_GENERATION
from ...passes import ModuleBoundaries
from ...report import Limit
from ..decoder import CallModel, Decoder, call_plain, device_of, weight_sharing_copy
from ..patches import quietly
from .encoder import Encoder
from .indexers import replace_indexers, settle_ties
from .multimodal import MultimodalEncoder, find_boundaries
from .quantized import replace_quantized_layers
from .recurrent import Cell, replace_recurrent_layers
from .rope import pin_rope, reset_rope
from .seq2seq import Seq2SeqEncoder, add_example_source, call_decoder

# The names under which a config, or a plain module, may state its context length.
LENGTH_SETTINGS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions",
    "block_size", "context_length",
)  # fmt: skip


@dataclass(frozen=True)
class Description:
    """What a model says of itself."""

    name: str
    context_length: int | None
    config: PreTrainedConfig
    generation_config: GenerationConfig

    @property
    def why_no_generation(self) -> str | None:
        """Why generating from this model's logits would be wrong, or None if it would not."""
        return getattr(self.generation_config, NO_GENERATION, None)

    @property
    def message_ends(self) -> list[int]:
        """The ids that end a message, which are the generation config's EOS tokens."""
        ends = self.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())


class Adapted(NamedTuple):
    """A copy of a model that can be captured."""

    decoder: Decoder
    cells: dict[str, Cell]  # the recurrent layers by path; the decoder has stand-ins for them
    limits: list[Limit]  # the lengths past which the copy differs from the model


def as_decoder(model: nn.Module, call: CallModel | None = None) -> Decoder:
    """Return a weight-sharing copy that computes what the model does, to compare a graph with.

    Two things that the model leaves to chance are fixed: RoPE forgets earlier long sequences, and
    the top-k of sparse attention breaks ties by age.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    own = weight_sharing_copy(model)
    replace_quantized_layers(own)
    reset_rope(own)
    settle_ties(own)
    if call is None and is_encoder_decoder(own):
        add_example_source(own)
        return Decoder(own, call_decoder)
    return Decoder(own, call or (call_plain if _pretrained(model) is None else _call))


def describe(model: nn.Module) -> Description:
    """Return a model's name, context length and configurations."""
    inner = _pretrained(model)
    config = PreTrainedConfig() if inner is None else copy.deepcopy(inner.config)
    settings = getattr(inner, "generation_config", None) or GenerationConfig()
    if inner is not None and (reason := _why_no_generation(inner)):
        settings = copy.deepcopy(settings)
        setattr(settings, NO_GENERATION, reason)
        settings._from_model_config = False  # or loading it would drop that setting
    model = model if inner is None else inner
    return Description(
        name=type(model).__name__,
        context_length=_context_length(model),
        config=config,
        generation_config=settings,
    )


def adapt(model: nn.Module, description: Description, call: CallModel | None = None) -> Adapted:
    """Return a copy with traceable kernels, fixed RoPE, and stand-ins for what cannot be traced."""
    decoder = as_decoder(model, call)
    name = description.name
    _check_placement(decoder.model, name)
    if description.config.is_encoder_decoder and decoder.call is not call_decoder:
        reason = "an encoder-decoder must be given as it is: merge any adapter, and leave out call="
        raise UnsupportedModelError(name, "forward", reason)
    for module in decoder.modules():
        _choose_traceable_kernels(module)
    limits = pin_rope(decoder.model)
    cells = {} if _pretrained(decoder.model) is None else replace_recurrent_layers(decoder.model)
    replace_indexers(decoder.model)
    return Adapted(decoder, cells, limits)


def is_encoder_decoder(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and model.config.is_encoder_decoder


def _why_no_generation(model: PreTrainedModel) -> str | None:
    """Return a reason if the model's ``generate`` feeds it more than the text, as XLM's does."""
    if is_encoder_decoder(model):
        return None
    ids = torch.ones(1, 3, dtype=torch.int64, device=device_of(model))
    fed = ids
    with contextlib.suppress(Exception), quietly():  # such a model cannot generate from ids alone
        fed = model.prepare_inputs_for_generation(ids, use_cache=False)["input_ids"]
    if fed is None or fed.shape[1] <= ids.shape[1]:
        return None
    return (
        f"{type(model).__name__} cannot generate here: its own generate appends a token at each "
        "step and takes it back, so ours would choose other tokens. Call it for its logits"
    )


def boundaries_of(model: nn.Module) -> ModuleBoundaries:
    """Return the paths of a model's token embedding, rotary embedding and body.

    Only transformers has a convention for finding them. Any other model gets none.
    """
    try:
        inner = _pretrained(model)
        return ModuleBoundaries() if inner is None else find_boundaries(model, inner)
    except Exception:  # the model does not say where they are, and so will take only ids
        return ModuleBoundaries()


def encoder_of(model: nn.Module) -> Encoder | None:
    """Return what the model runs before its decoder, if it is multimodal or has an encoder."""
    if is_encoder_decoder(model):
        return Seq2SeqEncoder(model)
    if (inner := _pretrained(model)) is None or inner.config.get_text_config() is inner.config:
        return None
    with contextlib.suppress(Exception):  # the model does not say where its decoder is
        return MultimodalEncoder(inner)
    return None


def _pretrained(model: nn.Module) -> PreTrainedModel | None:
    """Return the transformers model, if ``model`` is one or is PEFT's wrapper of one."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    return model if isinstance(model, PreTrainedModel) else None


def _call(model: nn.Module, tokens: Tensor) -> Any:
    """Call a transformers model without its cache, with the arguments that it accepts."""
    # Without a mask, transformers looks for packed sequences, which mixes positions.
    wanted = {"attention_mask": torch.ones_like(tokens), "use_cache": False, "return_dict": True}
    accepted = inspect.signature(model.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    given = {k: v for k, v in wanted.items() if takes_any or k in accepted}
    return model(input_ids=tokens, **given) if "input_ids" in accepted else model(tokens, **given)


def _check_placement(model: nn.Module, name: str) -> None:
    devices = {str(p.device) for p in model.parameters()}
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    offloaded = any(getattr(hook, "offload", False) for hook in hooks)
    if len(devices) > 1 or offloaded or any(hasattr(p, "device_mesh") for p in model.parameters()):
        raise UnsupportedModelError(
            name,
            "device_map",
            "its weights are spread over devices or offloaded. Load it onto one device, or shard "
            "it with transform(model, mesh=mesh) or --tensor-parallel",
        )


def _choose_traceable_kernels(module: nn.Module) -> None:
    config = getattr(module, "config", None)
    if isinstance(config, PreTrainedConfig):
        if config._attn_implementation not in (None, "eager", "sdpa"):
            config._attn_implementation_internal = "eager"
        # The other implementations sort the tokens by expert. This one gathers a weight for each
        # token, which the pass `route_experts` then undoes.
        config._experts_implementation_internal = "batched_mm"


def _context_length(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    if isinstance(config, PreTrainedConfig):
        config = config.get_text_config(decoder=True)
    found = (getattr(holder, name, None) for holder in (config, model) for name in LENGTH_SETTINGS)
    return next((n for n in found if isinstance(n, int) and n > 0), None)
