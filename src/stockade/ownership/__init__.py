"""Watermarks, fingerprints, and the attacks that try to remove them."""
