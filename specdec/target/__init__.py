"""The target model: a Hugging Face model that runs with specdec's KV cache and masks."""
