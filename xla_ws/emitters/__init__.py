"""From a fusion and its block-level parameters to a tile program, and from that to Gluon source."""
