"""The *encoder*: whatever a transformers model runs before its decoder, such as a vision tower.

The compiler does not rewrite it, so it runs as transformers' own code. A saved folder holds its
weights. An ONNX export holds *subgraphs* instead, which are ONNX files that replace the ``forward``
of its submodules.
"""

import abc
import copy
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

import torch
import transformers
from torch import Tensor, nn

from ..decoder import weight_sharing_copy
from .checkpoint import without_weights

Inputs = dict[str, Any]  # as a processor gives them
REDO = "Export again, with such an input as example=."


class Encoder(abc.ABC):
    """A weight-sharing copy of a model, of which only what precedes the decoder is run."""

    NAME: ClassVar[str]  # of this kind of encoder, in a stored folder

    def __init__(self, model: Any) -> None:
        self.model: Any = weight_sharing_copy(model)

    @abc.abstractmethod
    def examples(self) -> Iterator[Inputs]:
        """Yield inputs that the model may take, by its configuration, in several sizes."""

    @abc.abstractmethod
    def results(self, inputs: Inputs) -> list[Tensor]:
        """Run the encoder, and return all that the decoder is given."""

    @abc.abstractmethod
    def parts(self) -> dict[str, nn.Module]:
        """Return the submodules that a subgraph may replace, by name. Some lie within others."""

    @abc.abstractmethod
    def weights(self, with_submodules: bool) -> dict[str, Tensor]:
        """Return the tensors that the encoder reads, with or without those of its ``parts``."""

    @property
    def class_name(self) -> str:
        """The name of the model's class in transformers, from which a folder rebuilds it."""
        if getattr(transformers, name := type(self.model).__name__, None) is not type(self.model):
            raise ValueError(f"{name} is not a class of transformers, and no folder holds code")
        return name

    def in_float32(self) -> Self:
        """Return a copy in float32 on the CPU."""
        model = weight_sharing_copy(self.model)
        # `Module.to` would convert the parameters in place, and they are the user's too.
        for module in model.modules():
            for name, x in [*module.named_parameters("", False), *module.named_buffers("", False)]:
                plain = x.detach().to("cpu", torch.float32 if x.is_floating_point() else None)
                is_buffer = not isinstance(x, nn.Parameter)
                setattr(module, name, plain if is_buffer else nn.Parameter(plain, False))
        return type(self)(model)

    @classmethod
    def rebuilt(
        cls,
        class_name: str,
        config: Any,
        weights: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Self:
        """Build an encoder from a folder's weights.

        The decoder's weights take no memory. They hold NaN, so no result can depend on them.
        """
        kind = getattr(transformers, class_name, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise ValueError(f"this version of transformers has no model {class_name}")
        model = without_weights(lambda: kind(copy.deepcopy(config)))
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        state = model.state_dict(keep_vars=True)
        if unknown := weights.keys() - state:
            raise ValueError(f"in this version of transformers, {class_name} has no {min(unknown)}")
        tied = {state[name]: x for name, x in weights.items()}
        others = {name: tied.get(x, nan.expand(x.shape)) for name, x in state.items() if x.is_meta}
        model.load_state_dict(others | dict(weights), strict=False, assign=True)
        return cls(model.to(device))

    def disable_submodules(self) -> None:
        """Make each submodule refuse its input, until it is given a subgraph as its ``forward``."""
        for name, module in self.parts().items():

            def refuse(*_: Any, name: str = name, **__: Any) -> NoReturn:
                raise ValueError(f"this input is not supported: the export has no {name}. {REDO}")

            module.forward = refuse
