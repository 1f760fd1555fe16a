"""The network interface, heads, loss and masks. Imports nothing else of armodels."""
