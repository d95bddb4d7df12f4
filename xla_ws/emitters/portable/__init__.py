"""Lowers tile programs to `mma.sync` and `cp.async`, which every card since Ampere has."""
