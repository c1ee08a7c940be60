# An EAGLE-3 head for a small model, from nothing, within 15 minutes on two CPU cores.
#   specdec train quickstart
output: checkpoints/quickstart

target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: self
  limit: 720
  max_minutes: 4.5  # A slow machine completes fewer prompts.
  max_new_tokens: 112
  default_temperature: 0.5
  validation: 0.04
  batch_tokens: 30720
  shard_size: 120
  features: store  # Up to 0.6 GB. Recomputing the hidden states would take as long as training.

head:
  kind: eagle3
  draft_vocab: 8192
  dtype: bfloat16

train:
  max_minutes: 4.5
  batch_tokens: 1280
  muon_steps: 3
  lr: 8.0e-3
  checkpoint_steps: 50
  validation_steps: 100

eval:
  prompts: builtin:chat+math+code
  limit: 12
  max_new_tokens: 56
  draft_tokens: 4
