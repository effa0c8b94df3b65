"""The prior: a map from standard normal latents to named scalars and functions."""
