"""Whether attention in scaled f16 has had the range that it needed."""
