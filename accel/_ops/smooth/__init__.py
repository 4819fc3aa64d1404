"""Ops that keep what torch keeps, or less, and make fewer passes."""
