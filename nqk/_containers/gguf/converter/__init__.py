"""Drives the converter in the user's checkout of llama.cpp, for families that have no record."""
