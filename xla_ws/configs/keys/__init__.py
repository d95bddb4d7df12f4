"""The key under which a fusion's entry is stored."""
