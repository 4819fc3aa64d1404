"""Scalar maths, written once for both devices."""
