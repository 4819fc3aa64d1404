# No compiled module imports this one. Python sees record.pyi.
