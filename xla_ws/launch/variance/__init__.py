"""The family of variances."""
