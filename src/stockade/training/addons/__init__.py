"""Additions to any objective."""
