"""The passes that turn a tile program into a warp-specialized one. `pipeline` gives their order."""
