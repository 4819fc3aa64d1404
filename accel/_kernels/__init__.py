"""Kernel bodies. Each is written once, against a team, and compiles for the CPU and for CUDA."""
