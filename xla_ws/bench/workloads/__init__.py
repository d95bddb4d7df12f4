"""The programs that the suites race, other than whole models."""
