"""Find out what an attacker can do to your image classifier, and fix it."""
