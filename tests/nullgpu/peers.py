"""Make this process the first of several, whose peers do not exist."""

import os

import torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from specdec.train.distributed import Distributed


def pretend_peers(count, sharded):
    """DDP or FSDP2 then shares out the head and each batch for real, and its collectives do nothing.

    Work that the processes would divide on the host, such as writing shards, all falls to this one.
    """
    os.environ |= {"WORLD_SIZE": str(count), "RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    if sharded:
        os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    torch.distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    Distributed.shard = Distributed.all_gather = Distributed.all_reduce = lambda dist, own: own
    # These compare what the peers send, and would read zeros.
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *_: None
    torch.distributed.Reducer._rebuild_buckets = lambda reducer: False
    wrap = DistributedDataParallel.__init__

    def wrap_silently(module, *args, **keys):
        wrap(module, *args, **keys)
        module.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = wrap_silently
