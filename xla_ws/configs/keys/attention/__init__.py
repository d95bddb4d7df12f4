"""What is particular to the keys of attention."""
