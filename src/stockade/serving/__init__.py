"""A model and its guards behind the REST API of the Open Inference Protocol."""
