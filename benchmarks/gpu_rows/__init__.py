"""The measurements of `benchmarks/gpu.py`. Each yields (name, figure) pairs."""
