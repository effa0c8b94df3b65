"""Meshes: reference cells, the one `Mesh` with its regions and sides, and the reading of mesh files."""
