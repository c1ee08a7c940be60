"""Tensor code that targets, heads and the engine share: attention, KV cache and sampling."""
