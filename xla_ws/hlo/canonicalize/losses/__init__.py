"""Rewrites that apply only to the logits of a loss, and to their gradient."""
