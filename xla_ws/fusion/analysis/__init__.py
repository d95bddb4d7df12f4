"""Questions about the graph that every matcher asks."""
