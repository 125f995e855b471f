"""Results as JSON and HTML."""
