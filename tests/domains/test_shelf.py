import tracemalloc

import torch

from cbns.domains.data.shelf import Shelf


def test_tensors_come_back_whole_and_many_take_no_more_memory_than_a_few():
    shelf = Shelf()
    tracemalloc.start()
    for number in range(100):
        shelf[str(number)] = {"values": torch.full((500, 500), number / 2).T}
        assert shelf[str(number // 2)]["values"].unique().tolist() == [number // 2 / 2]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 5_000_000 and len(shelf) == 100 and "100" not in shelf
