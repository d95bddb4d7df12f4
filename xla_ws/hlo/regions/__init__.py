"""Brings into one block what loops, barriers and manual computations keep apart.

Fusion sees one block at a time, but JAX may put a mask, a forward pass and its backward pass in
three. `opening` applies the rewrites of this package in order.
"""
