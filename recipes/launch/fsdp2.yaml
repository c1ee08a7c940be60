# The head's float32 weights, gradients and optimiser moments shared out between the processes.
#   accelerate launch --config_file recipes/launch/fsdp2.yaml --num_processes 8 -m specdec.train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"  # specdec casts by target.dtype.
fsdp_config:
  fsdp_version: 2
  # The head is one unit, so no other fsdp_ key has an effect.
  fsdp_auto_wrap_policy: NO_WRAP
  fsdp_reshard_after_forward: false
  fsdp_cpu_ram_efficient_loading: false
