# DFlash for SmolLM2-135M-Instruct on a CPU: the quickstart with more data and more time.
#   specdec train smollm2-135m/dflash
output: checkpoints/smollm2-135m-dflash-run

target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  prompts: self
  limit: 2400
  max_new_tokens: 160
  default_temperature: 0.5
  batch_tokens: 16384
  shard_size: 300
  features: store  # Up to 3.8 GB.

head:
  kind: dflash
  engines: [vllm]
  draft_vocab: 8192
  dtype: bfloat16

train:
  max_minutes: 30
  batch_tokens: 3072
  muon_steps: 3
  lr: 3.0e-3
  checkpoint_steps: 50
  validation_steps: 100

eval:
  prompts: builtin
  limit: 35
  max_new_tokens: 64
