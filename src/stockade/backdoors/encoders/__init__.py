"""Encoders: pretraining, probing, a test backdoor, and scanning and repair without labels."""
