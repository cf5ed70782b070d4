"""Change a decoder after it was transformed. It must then give the new logits, or be refused.

Each change is a context manager that undoes itself, after which the decoder must work again.
"""

import contextlib
import random
import tempfile
import types
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import sh_compile

PER_DECODER = 3
EXPORTED = 0.05  # the share of the changes after which an export is made too


def _some_tensor(model, chance):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    name, tensor = chance.choice([(name, x) for name, x in tensors if x.is_floating_point()])
    path, _, name = name.rpartition(".")
    return model.get_submodule(path), name, tensor


def _some_layer(model, chance):
    return chance.choice([module for module in model.modules() if isinstance(module, nn.Linear)])


def _edit(how):
    @contextlib.contextmanager
    def edited(model, chance):
        _, _, tensor = _some_tensor(model, chance)
        before = tensor.clone()
        how(tensor, chance)
        yield
        tensor.data.copy_(before)

    return edited


def _in_inference_mode(tensor, chance):
    with torch.inference_mode():
        tensor.data.mul_(0.8)


def _one_element(tensor, chance):
    tensor.data[tuple(map(chance.randrange, tensor.shape))] = 0.9


@contextlib.contextmanager
def _other_data(model, chance):
    _, _, tensor = _some_tensor(model, chance)
    before = tensor.data
    tensor.data = 0.8 * before
    yield
    tensor.data = before


@contextlib.contextmanager
def _replaced_tensor(model, chance):
    module, name, tensor = _some_tensor(model, chance)
    is_parameter = isinstance(tensor, nn.Parameter)
    setattr(module, name, nn.Parameter(0.8 * tensor) if is_parameter else 0.8 * tensor)
    yield
    setattr(module, name, tensor)


@contextlib.contextmanager
def _replaced_layer(model, chance):
    before = model.head
    model.head = nn.Linear(before.in_features, before.out_features)
    yield
    model.head = before


@contextlib.contextmanager
def _train_mode(model, chance):
    model.train()
    yield
    model.eval()


def _patched_forward(model, chance):
    layer = _some_layer(model, chance)
    halved = types.MethodType(lambda self, x: nn.Linear.forward(self, x) / 2, layer)
    return mock.patch.object(layer, "forward", halved)


def _patched_class(model, chance):
    return mock.patch.object(nn.Linear, "forward", lambda self, x: x @ self.weight.T)


def _global_hook(model, chance):
    layer = _some_layer(model, chance)
    return register_module_forward_hook(lambda module, _, y: y / 2 if module is layer else y)


CHANGES = {
    "edit in place": _edit(lambda tensor, _: tensor.mul_(0.8)),
    "edit through .data": _edit(lambda tensor, _: tensor.data.mul_(0.8)),
    "edit of one element": _edit(_one_element),
    "edit in inference mode": _edit(_in_inference_mode),
    "other .data": _other_data,
    "replaced tensor": _replaced_tensor,
    "replaced layer": _replaced_layer,
    "attribute": lambda model, _: mock.patch.object(model, "onset", model.onset - 9),
    "entry of a dict": lambda model, _: mock.patch.dict(model.described, heads="normed"),
    "hook": lambda m, chance: _some_layer(m, chance).register_forward_hook(lambda *a: a[2] / 2),
    "pre-hook": lambda m, c: _some_layer(m, c).register_forward_pre_hook(lambda _, x: x[0] / 2),
    "global hook": _global_hook,
    "patched forward": _patched_forward,
    "patched class": _patched_class,
    "train mode": _train_mode,
}


def fault_after_changes(model, lm, difference, seed, names=None):
    """Return what goes wrong after a few changes, if anything.

    ``difference(model, lm)`` says how the logits of the two differ, or returns None.
    """
    chance = random.Random(seed)
    tokens = torch.arange(1, 10)[None]
    expected = lm(tokens).logits
    for name in names or chance.sample(list(CHANGES), PER_DECODER):
        earlier = lm(tokens[:, :5]).cache
        with CHANGES[name](model, chance):
            fault = _fault_in_cache(model, lm, earlier, tokens)
            fault = fault or _unless_refused(difference, model, lm)
            if chance.random() < EXPORTED:
                fault = fault or _unless_refused(_difference_of_export, model, lm, difference)
        if fault:
            return f"after the change '{name}', {fault}"
        if not torch.equal(lm(tokens).logits, expected):
            return f"the logits do not come back when the change '{name}' is undone"
    return None


def _unless_refused(check, *arguments):
    try:
        return check(*arguments)
    except ValueError as error:
        if "transform it again" not in str(error):
            raise
        return None


def _fault_in_cache(model, lm, earlier, tokens):
    try:
        ours = lm(tokens[:, 5:], cache=earlier).logits
    except ValueError as error:
        return None if "changed since" in str(error) else str(error)
    expected = model(tokens)[:, 5:]
    is_right = (ours - expected).abs().max() <= 2e-4 * expected.abs().max()
    return None if is_right else "an earlier cache gives other logits"


def _difference_of_export(model, lm, difference):
    with tempfile.TemporaryDirectory() as folder:
        sh_compile.export_onnx(lm, folder)
        return difference(model, sh_compile.load_onnx(folder))
