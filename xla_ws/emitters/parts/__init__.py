"""The parts from which emitters put tile programs together."""
