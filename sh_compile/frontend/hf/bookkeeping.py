"""What transformers changes in a model by itself when it is run or saved.

None of that is a change to the function that the model computes.
"""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedConfig

from .rope import short_rope_attributes

# Fields of a config that save_pretrained, pipeline, Trainer and most scripts set in passing.
SETTINGS = frozenset(
    {
        "_attn_implementation_internal",
        "_experts_implementation_internal",
        "_name_or_path",
        "_output_attentions",
        "architectures",
        "bos_token_id",
        "dtype",
        "eos_token_id",
        "output_hidden_states",
        "pad_token_id",
        "return_dict",
        "transformers_version",
        "use_cache",
    }
)


def configs_in(modules: Mapping[str, nn.Module]) -> dict[str, PreTrainedConfig]:
    """Return each config that these modules have, and each within those, under its first path."""
    found = dict[int, tuple[str, PreTrainedConfig]]()

    def search(path: str, owner: object) -> None:
        for name, value in vars(owner).items():
            if isinstance(value, PreTrainedConfig) and id(value) not in found:
                found[id(value)] = f"{path}.{name}", value
                search(f"{path}.{name}", value)

    for path, module in modules.items():
        search(path, module)
    return dict(found.values())


def is_own_hook(hook: object) -> bool:
    """Return whether transformers installed the hook, as it does to collect hidden states."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def without_traces_of_use(module: nn.Module, attributes: dict[str, object]) -> dict[str, object]:
    """Return a module's attributes as they would be had it only ever seen short sequences."""
    settled = attributes | short_rope_attributes(module)
    settled.pop("_output_capturing_hooks_installed", None)
    return settled
