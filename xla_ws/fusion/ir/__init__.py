"""The expression IR: what a kernel computes for each point of its tile space."""
