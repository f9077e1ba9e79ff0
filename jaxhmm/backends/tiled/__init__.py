"""The engine's recursions, laid out for vector hardware: sequences along the last axis, and positions in blocks.

The CPU and GPU back ends share these. They differ in their `Loops`, and in which recursion they give a job to.
"""
