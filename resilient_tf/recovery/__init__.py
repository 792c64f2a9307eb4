"""The state of a run, and what each task does about a fault. Nothing here imports TensorFlow."""
