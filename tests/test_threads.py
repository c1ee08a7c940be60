import threading

import torch

from specdec.support.threads import start_thread_pool


def test_side_threads_keep_to_one_core_and_leave_the_others_theirs():
    before, together = torch.get_num_threads(), threading.Barrier(3)
    torch.set_num_threads(2)
    try:
        with start_thread_pool("side", 3) as pool:
            counts = list(pool.map(lambda _: (together.wait(30), torch.get_num_threads())[1], range(3)))
        assert (counts, torch.get_num_threads()) == ([1, 1, 1], 2)
    finally:
        torch.set_num_threads(before)
