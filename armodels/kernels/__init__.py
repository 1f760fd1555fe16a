"""Compiled sampling kernels. Imported on first use."""
