"""Where events go: the run log, TensorBoard and Prometheus."""
