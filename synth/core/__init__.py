"""Shared data types and geometry."""
