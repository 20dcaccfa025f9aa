"""Checking a run, and seeing where its time goes. The flags and the tools are the interface."""
