"""Rewrites that let a loop update a stack of KV caches in place."""
