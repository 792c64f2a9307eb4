"""How a checkpoint's index ends. Kept apart from `bundle`, so that a listing needs no TensorFlow."""

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
