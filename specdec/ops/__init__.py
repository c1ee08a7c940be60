"""Tensor code that targets, heads and the engine share: attention, the KV cache, sampling and verification."""
