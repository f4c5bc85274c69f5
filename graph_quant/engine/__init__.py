"""Runs the passes on the graphs that Dynamo takes from a running model."""
