"""Checkpoints at rest: the format of a directory, and how to read and change one safely."""
