"""Convert an EAGLE-3 head with the 3.1 norms into one that llama.cpp can run."""
