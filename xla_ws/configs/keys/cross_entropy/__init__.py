"""What is particular to the keys of cross-entropy."""
