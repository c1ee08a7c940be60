# EAGLE-3 for Llama-3.1-8B-Instruct on one 24 GB GPU, of which the target takes 16. The model is gated: run
# `hf auth login` first.
#   specdec train llama-3.1-8b/eagle3-24gb
output: checkpoints/llama-3.1-8b-eagle3-24gb

target:
  model: meta-llama/Llama-3.1-8B-Instruct

data:
  prompts: HuggingFaceH4/ultrachat_200k@train_sft
  column: messages
  limit: 20000
  max_length: 1024  # Longer prompts would not fit the memory.
  max_new_tokens: 512
  validation: 0.01
  batch_tokens: 18432  # A cache of 2.6 GB.

head:
  kind: eagle3
  engines: [vllm, sglang, trtllm]
  draft_vocab: 16000
  intermediate_size: 6144  # The target's is 14,336.

train:
  epochs: 3
  depth: 3
  batch_tokens: 16384
  pack_rows: 1536
  checkpoint_activations: true
  lr: 1.0e-3

eval:
  prompts: builtin
  max_new_tokens: 256
