"""Forward solutions, and synthetic data from stated true values."""
