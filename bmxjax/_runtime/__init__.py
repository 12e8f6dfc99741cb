"""Chunking, row layouts, summation, device meshes, threads and checkpoints."""
