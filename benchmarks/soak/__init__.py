"""The chaos soak. Run `python -m benchmarks.soak --help`."""
