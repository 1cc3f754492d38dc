import torch

from compilation.native.launch import empty_strided
from model_executor.runner.recycling import Recycler


def result(rows):
    return empty_strided((rows, 1024), (1024, 1), torch.float32)


def test_memory_is_lent_again_only_once_no_view_of_it_is_left():
    with Recycler().active():
        first = result(512).fill_(1)
        address, view = first.data_ptr(), first[7:]
        del first
        second = result(512).fill_(2)
        assert view.eq(1).all()
        del view
        third = result(300)
        assert third.data_ptr() == address and third.eq(1).all() and second.eq(2).all()


def test_growing_results_leave_no_blocks_behind():
    recycler = Recycler()
    with recycler.active():
        for rows in range(256, 300):
            assert result(rows).data_ptr() != result(1).data_ptr()
    assert len(recycler._blocks) == 1
