# EAGLE-3 for SmolLM2-135M-Instruct without the two norms of EAGLE 3.1, so that its GGUF export needs no conversion.
#   specdec train smollm2-135m/eagle3-gguf
#   specdec export checkpoints/smollm2-135m-eagle3-gguf/head head.gguf --format gguf --quantization q8_0
output: checkpoints/smollm2-135m-eagle3-gguf

target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: self
  limit: 2400
  max_new_tokens: 160
  default_temperature: 0.5
  batch_tokens: 16384
  shard_size: 300
  features: store  # Up to 2.5 GB.

head:
  kind: eagle3
  engines: [gguf, vllm, sglang, trtllm]
  fc_norm: false
  norm_output: false
  draft_vocab: 8192
  dtype: bfloat16

train:
  max_minutes: 30
  depth: 4
  keep_ratio: 0.5
  keep_floor: 0.1
  batch_tokens: 3072
  muon_steps: 3
  lr: 4.0e-3
  checkpoint_steps: 50
  validation_steps: 100

eval:
  prompts: builtin
  limit: 35
  max_new_tokens: 64
