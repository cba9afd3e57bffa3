"""Packaged recipes, and the text that the smallest ones train on."""
