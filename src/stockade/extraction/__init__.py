"""Copying a model through its answers, and defences against that."""
