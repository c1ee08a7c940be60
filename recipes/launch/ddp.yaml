# A copy of the head in each process, on one node.
#   accelerate launch --config_file recipes/launch/ddp.yaml --num_processes 8 -m specdec.train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # specdec casts by target.dtype.
