"""Domains, their forests of quadtrees or octrees, and the partition between ranks."""
