"""Ops along one dim: scans and soft sorting."""
