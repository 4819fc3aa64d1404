"""The compiled core of `convert`. Other compiled modules see only a module's `.pxd`, and Python only its `.pyi`.

Each imports only from those before it: solver, graph, replay, ledger, calls, accounts, policy, operands, describe,
record. Start with graph.pyx, which states the invariants.
"""
