"""Markov chain Monte Carlo: samplers, their starts, and the loop that runs chains until they converge."""
