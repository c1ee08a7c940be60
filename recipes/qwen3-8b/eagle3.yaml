# EAGLE-3 for Qwen3-8B with thinking off, sized for 80 GB GPUs.
#   accelerate launch -m specdec.train qwen3-8b/eagle3
output: checkpoints/qwen3-8b-eagle3

target:
  model: Qwen/Qwen3-8B

data:
  prompts: HuggingFaceH4/ultrachat_200k@train_sft
  column: messages
  limit: 100000
  max_new_tokens: 1024
  chat_options:
    enable_thinking: false  # Match how the model is served; with thinking on, raise max_new_tokens too.
  validation: 0.005
  batch_tokens: 262144  # A cache of 41 GB.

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
