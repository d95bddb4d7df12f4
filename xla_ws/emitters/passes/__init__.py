"""The passes that turn a tile program into a warp-specialized one. `driver` gives their order."""
