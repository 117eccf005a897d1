"""Tokens trained each second by a whole run, on real engines and in a simulator of H100s."""
