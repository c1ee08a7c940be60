# EAGLE-3 for SmolVLM-256M-Instruct on a CPU.
#   specdec train smolvlm-256m/eagle3 --data.prompts YOUR_PROMPTS --eval.prompts OTHER_PROMPTS
output: checkpoints/smolvlm-256m-eagle3

target:
  model: HuggingFaceTB/SmolVLM-256M-Instruct

data:
  prompts: HuggingFaceH4/llava-instruct-mix-vsft@train
  limit: 480
  max_new_tokens: 96
  default_temperature: 0.5
  chat_options:
    do_image_splitting: false  # One tile for each image, in place of up to 17. Match how the model is served.
  batch_tokens: 16384
  shard_size: 120
  features: store

head:
  kind: eagle3
  draft_vocab: 8192
  dtype: bfloat16

train:
  max_minutes: 20
  depth: 4
  keep_ratio: 0.5
  batch_tokens: 1792
  muon_steps: 3
  lr: 6.0e-3
  checkpoint_steps: 100
  validation_steps: 200

eval:
  prompts: builtin:chat
  limit: 8
  max_new_tokens: 96
