"""What every job stands on: models, images, threats, the judge and the tuned copy."""
