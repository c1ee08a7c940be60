# EAGLE-3 for Llama-3.3-70B-Instruct on nodes of eight 80 GB GPUs: two processes, each with the target on four GPUs.
# The model is gated: run `hf auth login` first.
#   accelerate launch --config_file recipes/launch/fsdp2.yaml --num_processes 2 -m specdec.train llama-3.3-70b/eagle3
# A target split over GPUs decodes without CUDA graphs, so generate the completions with a serving engine if you can:
#   specdec train llama-3.3-70b/eagle3 --stage sample --target.gpus 1 --data.server http://localhost:8000
output: checkpoints/llama-3.3-70b-eagle3

target:
  model: meta-llama/Llama-3.3-70B-Instruct
  gpus: 4

data:
  prompts: HuggingFaceH4/ultrachat_200k@train_sft
  column: messages
  limit: 100000
  max_new_tokens: 1024
  validation: 0.005
  batch_tokens: 163840  # A cache of 56 GB, on each process's first GPU.

head:
  kind: eagle3
  engines: [vllm, sglang, trtllm]
  draft_vocab: 32000

train:
  epochs: 2
  depth: 5
  batch_tokens: 65536
  pack_rows: 20480
  lr: 5.0e-4

eval:
  prompts: builtin
  max_new_tokens: 256
  draft_tokens: 5
