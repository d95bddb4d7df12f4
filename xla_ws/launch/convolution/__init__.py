"""The family of convolutions: their splits, their cost and their keys."""
