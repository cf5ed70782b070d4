"""Wraps an engine in the right subclass of ``BudgetedModel``.

An *engine* runs the compiled model on a cache of fixed size. ``BudgetedModel`` gives it the
interface of a transformers model. transformers' ``pipeline`` knows a model only by the name of its
class, so each subclass is named like the original model's.
"""

import functools

from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..compiler import Compiled, CompileOptions, Program
from ..frontend.hf.encoder import Encoder
from ..frontend.hf.seq2seq import Seq2SeqEncoder
from ..report import Report
from ..runtime import Engine
from .encoder_decoder import BudgetedEncoderDecoder
from .model import BudgetedModel
from .subfolders import token_texts


def build_model(
    program: Program,
    options: CompileOptions,
    repack: bool = False,
    subfolders: tuple[str, ...] = ("",),
    *,
    trust_remote_code: bool = False,
) -> BudgetedModel:
    """Give a model a cache with these options, and return what ``sh_compile.transform`` returns.

    ``program`` is the model as verified graphs, still without a cache. With ``repack``, the result
    has its own copies of those weights that are faster in another layout. ``subfolders`` are those
    of the model's folder or repository that it may have come from. Recall reads the tokenizer
    there, whose own code runs only with ``trust_remote_code``.
    """
    description = program.model.description
    name = description.config.name_or_path
    read_texts = functools.partial(token_texts, name, subfolders[0], trust_remote_code)
    compiled = program.build(options, read_texts, repack)
    lm = wrap_engine(
        compiled.engine,
        compiled.report,
        config=description.config,
        generation_config=description.generation_config,
        encoder=compiled.encoder,
        compiled=compiled,
    )
    lm.subfolders = subfolders
    return lm


def wrap_engine(
    engine: Engine,
    report: Report,
    *,
    config: PreTrainedConfig,
    generation_config: GenerationConfig,
    encoder: Encoder | None,
    compiled: Compiled | None = None,
) -> BudgetedModel:
    """Return a transformers model that runs on ``engine``.

    ``encoder`` runs before the decoder: a vision or audio encoder, or that of an encoder-decoder.
    ``compiled`` is the compiler's result, which a model that was opened from a folder lacks.
    """
    if isinstance(encoder, Seq2SeqEncoder):
        model_class = _encoder_decoder_class(encoder.model.__class__)
    else:
        model_class = _decoder_class(config.model_type)
    return model_class(
        engine,
        report,
        config=config,
        generation_config=generation_config,
        encoder=encoder,
        compiled=compiled,
    )


@functools.cache
def _decoder_class(model_type: str) -> type[BudgetedModel]:
    """Return the subclass that is named like transformers' causal LM of this type, if any."""
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, BudgetedModel.__name__)
    return _subclass(name, BudgetedModel)


@functools.cache
def _encoder_decoder_class(original: type[PreTrainedModel]) -> type[BudgetedModel]:
    """Return the subclass that is named like ``original``.

    It also inherits the original's mixins that have a ``generate`` of their own, such as Whisper's.
    """
    own_mixins = [
        base
        for base in original.__mro__
        if issubclass(base, GenerationMixin)
        and base is not GenerationMixin
        and not issubclass(base, PreTrainedModel)
    ]
    return _subclass(original.__name__, BudgetedEncoderDecoder, *own_mixins)


def _subclass(name: str, base: type[BudgetedModel], *mixins: type) -> type[BudgetedModel]:
    """Make a subclass whose ``__name__`` is ``name``, and whose ``repr`` still shows ``base``."""
    members = {"__qualname__": base.__qualname__, "__module__": base.__module__}
    return type(name, (*mixins, base), members)
