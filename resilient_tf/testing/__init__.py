"""Clusters and faults for tests."""
