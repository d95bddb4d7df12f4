"""Where a kernel must round or load a value as XLA does."""
