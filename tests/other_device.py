"""A stand-in for a GPU. Its tensors are the CPU's, but say that they are on `meta`, and mix with no others.

Real meta tensors hold no numbers, so nothing whose shapes depend on the data could run on them.
"""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")
_WAITS = {
    "item",
    "tolist",
    "cpu",
    "nonzero",
    "unique",
    "bincount",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
_MAY_MIX = {
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "new_tensor",
    "backward",
    "expand_as",
    "view_as",
}
_INDEXING = {"__getitem__", "__setitem__"}


def is_there(value):
    return getattr(value, "_elsewhere", False)


class OtherDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by function, how often the host would have waited

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        given = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        there = any(map(is_there, given))
        if name == "__get__" and function.__self__.__name__ == "device" and there:
            return DEVICE
        if name == "__set__" and function.__self__.__name__ == "data":
            arguments[0]._elsewhere = is_there(arguments[1])
        if name == "_parse_to":
            return function(*arguments, **options)
        if name in ("to", "cpu"):
            return self._moved(name, arguments[0], [*arguments[1:], *options.values()])
        if there:
            self._check(name, arguments, given)
        if options.get("device") is not None:
            there, options["device"] = torch.device(options["device"]) == DEVICE, "cpu"
        result = function(*arguments, **options)
        for made in tree_leaves(result) if there else ():
            if isinstance(made, torch.Tensor) and not any(made is item for item in given):
                made._elsewhere = True
        return result

    def _moved(self, name, tensor, targets):
        like = next((item for item in targets if isinstance(item, torch.Tensor)), None)
        places = [torch.device(item) for item in targets if isinstance(item, str | torch.device)]
        there = (
            is_there(like)
            if like is not None
            else places == [DEVICE] or (is_there(tensor) and not places and name == "to")
        )
        dtype = next(
            (item for item in targets if isinstance(item, torch.dtype)),
            (tensor if like is None else like).dtype,
        )
        self.waits["cpu"] += is_there(tensor) and not there
        moved = tensor.to(dtype, copy=there != is_there(tensor))
        moved._elsewhere = there
        return moved

    def _check(self, name, arguments, given):
        assert name not in ("numpy", "__array__"), "a tensor of the device was read as an array"
        if name in _INDEXING:
            assert is_there(arguments[0]), "a tensor of the host was indexed or filled from the device"
            self.waits["mask"] += any(
                is_there(item) and item.dtype == torch.bool for item in tree_leaves(arguments[1])
            )
            given = [item for item in arguments[2:] if isinstance(item, torch.Tensor)]
        self.waits[name] += name in _WAITS
        stray = [tuple(item.shape) for item in given if item.dim() and not is_there(item)]
        assert not stray or name in _MAY_MIX, f"{name} got tensors of the shapes {stray} from the host"
