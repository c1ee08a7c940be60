"""The target: a stock transformers model, run with our cache and masks."""
