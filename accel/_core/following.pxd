# No compiled module imports this one. Python sees following.pyi.
