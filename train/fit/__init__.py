"""The training loop, with its step, optimisers, schedule and checkpoints."""
