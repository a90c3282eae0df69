"""The pixel path of the default method, for thin structures and for many small or touching instances.

A small U-Net is trained on the references in seconds. It runs at a *working scale*, at which instances have
a standard width, and takes the frozen encoder's patch features as *context*.
"""
