"""Where snapshots are kept, and when they are taken."""
