"""What scripts call in the place of TensorFlow's own. Each is a thin adapter on the one session object."""
