"""`slim.learning.train`, with recovery."""

from .frontends.slim import train

__all__ = ["train"]
