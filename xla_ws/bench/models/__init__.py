"""Whole models, written as users write them.

Each module has `SIZES`, which maps "full" and "tiny" to a config, and `inference` and `training`,
which take a config and return a function with example arguments. Some have `generation` too.
"""
