"""The tile schedulers that make a ragged dot of a matmul's tile program."""
