"""Lifespans, planners, their verifier, and the memory that they plan."""
