"""CUDA graphs and Triton kernels. `graphs` and `feed` need no Triton."""
