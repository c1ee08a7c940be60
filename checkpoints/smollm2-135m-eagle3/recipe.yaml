output: run
target:
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  adapter: null
  dtype: bfloat16
  device: auto
  gpus: 1
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  limit: null
  samples:
  - YOUR_RUN
  - YOUR_RUN
  weights:
  - 4.0
  - 3.0
  - 3.0
  column: []
  format: null
  encoding: null
  quoting: true
  raw: null
  every_turn: false
  keep_answers: false
  max_length: 256
  max_new_tokens: 192
  temperature: 0.0
  top_k: null
  top_p: null
  chat_options: {}
  validation: 0.02
  seed: 0
  batch_tokens: 32768
  shard_size: 1024
  max_minutes: null
  features: store
  store_dtype: bfloat16
  prompts:
  - YOUR_PROMPTS
  - YOUR_PROMPTS
  - YOUR_PROMPTS
head:
  kind: eagle3
  engines:
  - vllm
  - sglang
  - trtllm
  init: null
  allow_pickle: false
  layers: 1
  draft_vocab: 16384
  taps: null
  intermediate_size: null
  fc_norm: true
  norm_output: true
  train_output: false
  mask_token: null
  markov_rank: null
  dtype: bfloat16
  options: {}
train:
  max_steps: null
  epochs: null
  max_minutes: 122.0
  depth: 4
  depth_decay: 0.8
  keep_ratio: 0.5
  keep_floor: 0.1
  max_anchors: null
  loss: kl
  greedy_weight: null
  batch_tokens: 3072
  pack_rows: 32768
  checkpoint_activations: false
  compile: null
  optimizer: muon
  muon_steps: 3
  lr: 0.004
  warmup: 0.03
  weight_decay: 0.1
  clip: 1.0
  seed: 0
  checkpoint_steps: 100
  checkpoint_minutes: 10.0
  validation_steps: 400
eval:
  limit: null
  max_new_tokens: 128
  draft_tokens:
  - 4
  temperature: 0.0
  batch_size:
  - 1
  repeats: 1
  samples: 3
  prompts:
  - builtin:chat+math+code
hub:
  data_credit: Prompts from databricks-dolly-15k (Databricks, CC BY-SA 3.0), Self-Instruct
    (Apache-2.0), GSM8K (OpenAI, MIT), GPTeacher (model-written, MIT) and MBPP (Google
    Research, CC BY 4.0), with 1,500 that the target wrote itself. The target wrote
    every answer.
