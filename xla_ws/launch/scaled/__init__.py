"""Runs a kernel on f32 operands in scaled f16, and a fallback where that lacks the range."""
