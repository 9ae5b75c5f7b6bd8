"""The slot's stages: arrays in and out, with no I/O, no clock and no global random state."""
