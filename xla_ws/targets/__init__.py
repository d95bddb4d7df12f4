"""GPUs and their MMA instructions, as data."""
