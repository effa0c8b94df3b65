"""Whether the model accounts for the data, and how much of the answer is the prior's."""
