"""The one object that front ends touch, and what it does with the `tf.Session` under it."""
