"""Runs a step's blocks on one row, which holds only the tokens that matter, and each shared prefix once."""
