"""The mean and the variance of an array that no kernel of ours makes."""
