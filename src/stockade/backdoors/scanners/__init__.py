"""Methods that look for a backdoor in a model."""
