"""The compiled core of `convert`. Other compiled modules see only a module's `.pxd`, and Python only its `.pyi`.

Each imports only from those before it: solver, graph, replay, nodes, ledger, calls, accounts, policy, operands,
signs, results, describe, opaque, record. Start with graph.pyx, which states the invariants.
"""
