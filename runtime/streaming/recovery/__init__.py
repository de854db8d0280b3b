"""Correction of a fixed view's frames after a camera shift or a change of light."""
