"""Rewrites the gathers and scatters that move the rows of tokens, for experts and embeddings."""
