# @package _global_
# For network=FILE.py:Class without a YAML file of its own.
model: {}
