"""vLLM's connector for hidden states, without the CUDA stream and the pinned memory that a CPU lacks.

It is loaded in vLLM's own environment. The copy is made at once; the write and its lock stay vLLM's.
"""

from types import SimpleNamespace

import torch
from cpu_sampler import expand_batch_to_tokens
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as stock
from vllm.v1.sample import rejection_sampler

DONE = SimpleNamespace(query=lambda: True, synchronize=lambda: None)


class CpuConnector(stock.ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending):
        slots = (torch.tensor(pending.block_ids)[:, None] * self._block_size + torch.arange(self._block_size)).flatten()
        states = stock.extract_from_kv_cache(self._kv_cache, slots, len(pending.token_ids))
        tensors = {"hidden_states": states.contiguous(), "token_ids": pending.token_ids.clone()}
        self._req_copy_events[pending.req_id] = DONE
        self._executor.submit(self._write_tensors, tensors, DONE, pending.filename, self._lock_fds.pop(pending.req_id))


def _unless_empty(logits, k, p, cut=rejection_sampler.apply_top_k_top_p):
    """The CPU build's top-k fails on a step that has no drafts."""
    return cut(logits, k, p) if len(logits) else logits


rejection_sampler.apply_top_k_top_p = _unless_empty
rejection_sampler.expand_batch_to_tokens = expand_batch_to_tokens
