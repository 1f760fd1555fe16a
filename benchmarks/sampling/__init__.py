"""Sampling speed on a CPU, as ratios to peers in the same run: `python -m benchmarks.sampling --help`."""
