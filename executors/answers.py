"""The operations that compare two answers, which any table whose answers are distributions can share."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from cbns.executors.walk import Call, Operation

Value = Float[Tensor, "calls width"]
FIRST_COUNT = 2  # answers start with no and yes


class AnswerOperations:
    width: int  # of every value

    def by_name(self) -> dict[str, Operation]:
        return {
            "equal": self.equal,
            "equal_integer": self.equal,
            "less_than": self.less_than,
            "greater_than": lambda call, first, second: self.less_than(call, second, first),
        }

    def equal(self, call: Call, first: Value, second: Value) -> Value:
        return self._boolean((first * second).sum(-1))

    def less_than(self, call: Call, first: Value, second: Value) -> Value:
        return self._boolean(((first.cumsum(-1) - first) * second).sum(-1))

    def _boolean(self, yes: Float[Tensor, "calls"]) -> Value:
        return self._padded(torch.stack([1 - yes, yes], -1).clamp(0, 1))

    def _padded(self, value: Float[Tensor, "calls used"], start: int = 0) -> Value:
        return pad(value, (start, self.width - start - value.shape[-1]))
