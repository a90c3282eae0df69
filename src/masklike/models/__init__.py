"""Checkpoints, the networks built from them, and the runtimes that execute them.

Every tensor that enters or leaves this package is on the CPU.
"""
