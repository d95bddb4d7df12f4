"""Finds ragged dots with their epilogues, and the gathers that feed them."""
