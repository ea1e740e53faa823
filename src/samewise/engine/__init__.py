"""Continuous batching: schedules requests onto a runner, step by step. Knows no tensors."""
