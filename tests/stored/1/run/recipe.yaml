output: run
target:
  model: target
  revision: null
  adapter: null
  dtype: float32
  device: cpu
  gpus: 1
data:
  prompts:
  - prompts.jsonl
  limit: null
  samples: null
  server: null
  server_model: null
  server_concurrency: 128
  weights: []
  column: []
  format: null
  encoding: null
  quoting: true
  raw: null
  every_turn: false
  keep_answers: false
  max_length: 2048
  max_new_tokens: 12
  temperature: 0.0
  top_k: null
  top_p: null
  chat_options: {}
  validation: 0.25
  seed: 0
  batch_tokens: 32768
  shard_size: 2
  max_minutes: null
  features: store
  store_dtype: bfloat16
head:
  kind: eagle3
  engines: []
  init: null
  allow_pickle: false
  layers: 1
  draft_vocab: 100
  taps: null
  intermediate_size: null
  fc_norm: true
  norm_output: true
  train_output: false
  mask_token: null
  markov_rank: null
  options: {}
train:
  max_steps: 40
  epochs: null
  max_minutes: null
  depth: 3
  depth_decay: 0.8
  keep_ratio: 1.0
  keep_floor: 0.2
  max_anchors: null
  loss: kl
  greedy_weight: null
  batch_tokens: 8192
  pack_rows: 32768
  checkpoint_activations: false
  compile: null
  optimizer: muon
  muon_steps: 5
  lr: 0.02
  warmup: 0.03
  weight_decay: 0.1
  clip: 1.0
  seed: 0
  checkpoint_steps: 500
  checkpoint_minutes: 10.0
  validation_steps: 500
  wandb: null
eval:
  prompts:
  - prompts.jsonl
  limit: null
  max_new_tokens: 12
  draft_tokens:
  - 2
  temperature: 0.0
  batch_size:
  - 1
  repeats: 1
  samples: 3
hub:
  repo: null
  private: true
  base_model: null
  license: null
  data_credit: null
