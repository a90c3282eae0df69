"""The tiny networks that made the format 1 fixtures, rebuilt from seeds because weights are not committed."""

import zlib

import numpy as np
import tiny_models
import torch


def save_network(name, directory):
    """Save the model `name` of `tiny_models`, with each tensor drawn from a seed of its parameter name.

    `RandomState` has a frozen stream, so the weights do not depend on the NumPy or PyTorch version.
    """
    model = getattr(tiny_models, name)()
    for key, tensor in model.state_dict().items():
        noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(tensor.shape)
        if tensor.ndim > 1:
            values = 0.7 * tensor[0].numel() ** -0.5 * noise
        else:
            values = 0.02 * noise + (not key.endswith("bias"))
        tensor.copy_(torch.from_numpy(values))
    model.save_pretrained(directory)
    return str(directory)
