"""The null GPU, which runs the real CUDA path on a machine without a GPU. docs/null-gpu.md describes it."""
