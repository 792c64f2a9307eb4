"""Where each worker's input stands, and how to take it back there."""
