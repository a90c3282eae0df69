"""The default method. `method.py` lists its stages, and each other module implements one."""
