"""Compiles Gluon to PTX, assembles that, and checks and caches the result."""
