"""Operations that stay opaque in a graph, and of which a kernel can still take on the work."""
