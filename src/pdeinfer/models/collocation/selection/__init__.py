"""The choice of the prior's hyperparameters and of the basis."""
