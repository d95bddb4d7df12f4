"""Programs on a mesh: each value's sharding, and the block that one device runs."""
