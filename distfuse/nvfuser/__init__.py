"""Fusions written by hand, with nvFuser's Python interface."""
