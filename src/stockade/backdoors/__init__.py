"""Test backdoors, scanners that find them in a model, and repairs."""
