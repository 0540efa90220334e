"""Replays programs as CUDA graphs, where the GPU would otherwise wait for the host."""
