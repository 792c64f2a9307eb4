"""Input that the workers share through a queue of items."""
