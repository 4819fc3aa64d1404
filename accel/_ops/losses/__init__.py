"""Cross entropy: of logits that exist, and of logits that are computed a tile at a time."""
