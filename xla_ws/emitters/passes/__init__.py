"""The passes that both lowerings share."""
