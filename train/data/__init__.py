"""Training data: prompts, their completions and hidden states, and packed micro-batches."""
