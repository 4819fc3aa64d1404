"""What a model keeps for backward, measured and shown."""
