# EAGLE-3 for Llama-3.1-8B-Instruct, sized for 80 GB GPUs. The model is gated: run `hf auth login` first.
#   accelerate launch -m specdec.train llama-3.1-8b/eagle3
output: checkpoints/llama-3.1-8b-eagle3

target:
  model: meta-llama/Llama-3.1-8B-Instruct

data:
  prompts: HuggingFaceH4/ultrachat_200k@train_sft
  column: messages
  limit: 100000
  max_new_tokens: 1024
  validation: 0.005
  batch_tokens: 262144  # A cache of 37 GB.

head:
  kind: eagle3
  engines: [vllm, sglang, trtllm]
  draft_vocab: 32000

train:
  epochs: 3
  depth: 5
  batch_tokens: 65536
  lr: 1.0e-3

eval:
  prompts: builtin
  max_new_tokens: 256
  draft_tokens: 5
