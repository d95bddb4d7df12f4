"""Runs a kernel's printed Gluon source on NumPy, and checks its synchronization as it goes."""
