output: run
target:
  adapter: null
  dtype: auto
  device: auto
  gpus: 1
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
data:
  top_k: null
  top_p: null
  min_p: null
  repetition_penalty: null
  presence_penalty: null
  frequency_penalty: null
  logit_bias: null
  limit: 4096
  conversations: 0.0
  samples: null
  weights:
  - 8.0
  - 1.0
  - 1.0
  column: []
  format: null
  encoding: null
  quoting: true
  raw: null
  every_turn: false
  remote_images: false
  keep_answers: false
  max_length: 128
  max_new_tokens: 160
  temperature: 0.0
  as_served: false
  chat_options: {}
  validation: 0.04
  seed: 0
  batch_tokens: 24576
  shard_size: 512
  max_minutes: null
  features: store
  stream: false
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
  allow_pickle: false
  layers: 1
  draft_vocab: 32000
  taps: null
  intermediate_size: null
  sliding_window: null
  fc_norm: true
  norm_output: true
  train_output: false
  mask_token: null
  markov_rank: null
  dtype: bfloat16
  options: {}
  init: YOUR_HEAD
train:
  max_steps: null
  epochs: 3.0
  max_minutes: null
  depth: 4
  depth_decay: 0.8
  keep_ratio: 0.5
  keep_floor: 0.1
  max_anchors: null
  loss: kl
  loss_vocab: 4096
  long_context: 8192
  greedy_weight: null
  batch_tokens: 3072
  pack_rows: 32768
  checkpoint_activations: false
  compile: null
  optimizer: muon
  muon_steps: 3
  lr: 0.001
  warmup: 0.03
  weight_decay: 0.1
  clip: 1.0
  seed: 0
  checkpoint_steps: 50
  checkpoint_minutes: 10.0
  validation_steps: 150
eval:
  top_k: null
  top_p: null
  min_p: null
  repetition_penalty: null
  presence_penalty: null
  frequency_penalty: null
  logit_bias: null
  limit: null
  max_new_tokens: 128
  draft_tokens:
  - 4
  temperature: 0.0
  as_served: null
  batch_size:
  - 1
  repeats: 1
  samples: 3
  prompts:
  - builtin:chat+math+code
hub:
  license: apache-2.0
  data_credit: Prompts from databricks-dolly-15k (Databricks, CC BY-SA 3.0), Self-Instruct
    (Apache-2.0), GSM8K (OpenAI, MIT), GPTeacher (model-written, MIT) and MBPP (Google
    Research, CC BY 4.0). The target wrote every answer. The head that this run continued
    was trained on 11.5 million tokens, of answers to other prompts from those sets
    and to 1,500 that the target wrote itself.
