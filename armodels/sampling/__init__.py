"""The one sampler: its loop, noise, controls, stopping rules and engines."""
