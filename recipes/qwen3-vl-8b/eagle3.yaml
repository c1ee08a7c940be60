# EAGLE-3 for Qwen3-VL-8B-Instruct, on image and text prompts, sized for 80 GB GPUs.
#   accelerate launch -m specdec.train qwen3-vl-8b/eagle3
output: checkpoints/qwen3-vl-8b-eagle3

target:
  model: Qwen/Qwen3-VL-8B-Instruct

data:
  prompts: [HuggingFaceH4/llava-instruct-mix-vsft@train, HuggingFaceH4/ultrachat_200k@train_sft]
  column: messages
  limit: 100000
  max_new_tokens: 1024
  validation: 0.005
  batch_tokens: 229376  # A cache of 36 GB, which leaves room for the vision tower.

head:
  kind: eagle3
  engines: [vllm]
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
