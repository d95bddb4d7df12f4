"""The tile programs of attention's forward and backward passes."""
