"""The commands of `python -m accel`."""
