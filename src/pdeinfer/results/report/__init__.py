"""What people read: the terminal's summary, plots and the HTML report."""
