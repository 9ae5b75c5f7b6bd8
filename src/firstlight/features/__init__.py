"""Transforms that training and serving share, and the Feast store."""
