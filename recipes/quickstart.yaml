# An EAGLE-3 head for a small model, from nothing, within 15 minutes on two CPU cores.
#   specdec train quickstart
output: checkpoints/quickstart

target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: self
  limit: 600
  max_new_tokens: 112
  temperature: 0.5
  validation: 0.04
  batch_tokens: 16384
  shard_size: 300
  features: store  # About 0.5 GB. Reading every answer again would take as long as training.

head:
  kind: eagle3
  draft_vocab: 8192

train:
  max_minutes: 5.5
  depth: 3
  batch_tokens: 1536
  lr: 3.0e-3
  checkpoint_steps: 50
  validation_steps: 100

eval:
  prompts: builtin:chat+math+code
  limit: 15
  max_new_tokens: 64
  draft_tokens: 4
