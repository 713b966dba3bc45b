"""The ops that a plan runs as library calls between its fusions."""
