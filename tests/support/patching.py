"""What the tests of `patch` share."""

import copy
import inspect

import torch
import transformers
from prelayer.integrations.transformers import patch
from tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode


def pair(model_type, device="cpu", **rope):
    plain = tiny_model(model_type, **rope).to(device)
    return plain, patch(copy.deepcopy(plain))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def gradients(model, inputs):
    model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def snapshot(model):
    """Equal for a model that is the same in every class, attribute, hook and bit, under the same random state."""
    found = {"random state": _described(torch.get_rng_state())}
    for path, module in model.named_modules():
        tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        fields = {"__class__": type(module), **vars(module), **tensors}
        found |= {f"{path}:{name}": _described(value) for name, value in fields.items()}
    return found


def _described(value):
    if isinstance(value, torch.Tensor):
        data = None if value.is_meta else value.data.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.requires_grad, data
    if isinstance(value, transformers.PretrainedConfig):
        return _described(vars(value))
    if isinstance(value, dict):
        return [(key, _described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_described(item) for item in value]
    if inspect.ismethod(value):
        return value.__func__, id(value.__self__)
    return value if isinstance(value, int | float | str | None) else id(value)


class Ops(TorchDispatchMode):
    """The names of the ops that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masked = op.__name__.startswith("index") and "bool" in str([getattr(i, "dtype", "") for i in _list(args[1])])
        self.names.append("masked_index" if masked else op.__name__.partition(".")[0])
        return op(*args, **(kwargs or {}))

    @property
    def rotations(self):
        return self.names.count("apply_rope") + self.names.count("apply_rope_")


def _list(value):
    return value if isinstance(value, list | tuple) else []
