"""Demonstrations: what a person saw, did and earned, recorded by proxies."""
