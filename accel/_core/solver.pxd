# No compiled module imports this one. Python sees solver.pyi.
