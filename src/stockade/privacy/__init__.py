"""Differentially private training, and measuring what a model gives away."""
