"""A result on disk: the layout of its files, and their safe replacement."""
