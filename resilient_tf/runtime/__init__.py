"""TensorFlow and the process: private names, reading graphs, calls that can be abandoned, and exits."""
