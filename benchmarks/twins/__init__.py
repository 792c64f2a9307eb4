"""Twin runs: an ordinary script undisturbed on stock TensorFlow, and under ours with a fault."""
