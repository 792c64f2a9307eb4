"""Paths, URLs and the stores behind them. Nothing here imports TensorFlow."""
