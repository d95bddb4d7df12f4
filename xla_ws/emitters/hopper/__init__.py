"""Lowers tile programs to warp-specialized kernels, with Hopper's TMA and `wgmma`."""
