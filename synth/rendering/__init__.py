"""Render jobs, worker processes and frame scheduling."""
