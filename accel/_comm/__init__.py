"""Many tensors as one buffer, and collectives on them."""
