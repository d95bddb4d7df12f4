"""StableHLO in, a Graph out, and calls spliced back in. Nothing outside this package reads MLIR."""
