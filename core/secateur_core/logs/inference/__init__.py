"""Deciding from a sample what each column of a log holds, and what it is for."""
