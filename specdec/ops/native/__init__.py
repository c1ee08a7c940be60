"""specdec's CPU kernels: C++ that is compiled on first use, and the Python that calls it."""
