"""Detectors and purifiers to put in front of a model."""
