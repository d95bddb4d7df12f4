"""What was fused and what was not, as data and as text."""
