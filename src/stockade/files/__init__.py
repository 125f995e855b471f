"""Reading models and data; the model folder."""
