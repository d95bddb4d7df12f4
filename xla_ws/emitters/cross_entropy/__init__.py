"""The tile programs of cross-entropy, which are matmuls with a softmax in the epilogue."""
