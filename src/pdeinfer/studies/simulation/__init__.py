"""Forward solutions, and synthetic data from stated true values."""

from pdeinfer.studies.simulation.simulate import Simulation, simulate

__all__ = ["Simulation", "simulate"]
