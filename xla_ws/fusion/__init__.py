"""From a Graph to fusions, or to the reason why a dot stays with XLA. Knows nothing of kernels."""
