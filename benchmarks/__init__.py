"""Ours beside stock TensorFlow. Run `python -m benchmarks --help`."""
