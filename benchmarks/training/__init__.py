"""Training speed against peers: `python -m benchmarks.training --help`."""
