"""Finds dots with their epilogues."""
