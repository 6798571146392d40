import pytest
import torch
from shape_checks import ShapeError

from cbns.executors.operations import no_other
from cbns.inference.optimizer import orthogonalised


def test_a_wrong_shape_or_type_fails_any_test():
    with pytest.raises(ShapeError, match="orthogonalised: update is"):
        orthogonalised(torch.ones(2, 3, 4))
    with pytest.raises(ShapeError, match=r"no_other: members is .*int64"):
        no_other(torch.ones(3, dtype=torch.long))
