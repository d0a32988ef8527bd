"""What the tests of `patch` share."""

import copy

import torch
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
