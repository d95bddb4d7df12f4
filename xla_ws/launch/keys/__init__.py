"""The parts from which each family words the keys of its config entries."""
