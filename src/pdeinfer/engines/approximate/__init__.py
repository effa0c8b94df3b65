"""Engines that fit an approximation, and the importance sampling that corrects and tests it."""
