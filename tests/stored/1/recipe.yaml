output: run
target:
  model: target
  dtype: float32
  device: cpu
data:
  prompts: prompts.jsonl
  max_new_tokens: 12
  temperature: 0
  validation: 0.25
  shard_size: 2
  features: store
head:
  draft_vocab: 100
train:
  max_steps: 40
  lr: 0.02
eval:
  prompts: prompts.jsonl
  max_new_tokens: 12
  draft_tokens: 2
