"""The kernel model: a Gaussian-process prior on the fields, as a Karhunen-Loeve basis."""
