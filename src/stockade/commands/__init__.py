"""The public functions. Only this package chains jobs."""
