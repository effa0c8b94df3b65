"""How a run is carried out: its clock, random streams, checkpoint and workers."""
