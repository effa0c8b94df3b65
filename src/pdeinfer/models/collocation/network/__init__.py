"""The network model: a Bayesian physics-informed neural network."""
