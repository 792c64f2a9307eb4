"""TensorFlow itself: its private names, reading its graphs, and calls that can be abandoned."""
