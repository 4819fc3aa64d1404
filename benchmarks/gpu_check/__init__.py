"""`make gpu-check`. Until its first step has built accel, nothing here may import it."""
