"""The kernel families of attention's forward and backward passes."""
