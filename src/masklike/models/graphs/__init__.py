"""Pretrained models as plain tensor-to-tensor modules that any runtime can take.

These modules import transformers, which is slow, so they are imported only when a graph is built.
"""
