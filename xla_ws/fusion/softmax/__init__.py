"""A softmax of a dot's result, and its rewriting into the online form."""
