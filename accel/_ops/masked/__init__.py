"""Ops that keep bits for backward: activations, bounds, selection and pooling."""
