"""Rewrites the gathers and scatters that route tokens to and from a ragged dot."""
