"""The search for adversarial examples, and its checks on itself."""
