"""The int8 kernels' arithmetic in PyTorch, with exact sums where the kernels use 16-bit lanes."""

import torch


def rounded_weights(matrix):
    groups = matrix.float().unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half().float()
    inverse = torch.where(scales > 0, 1 / scales, 0)
    return ((groups * inverse).clamp(-127, 127).round() * scales).flatten(-2)


def rounded_activations(x):
    blocks = x.unflatten(-1, (-1, 16))
    pairs = blocks.unflatten(-1, (8, 2)).sum(-1).abs().amax(-1)
    lanes = blocks.abs().unflatten(-1, (4, 2, 2)).sum((-3, -1)).amax(-1)
    bound = torch.stack([blocks.abs().amax(-1), pairs, lanes / 2]).amax(0)[..., None]
    return ((blocks * torch.where(bound > 0, 127 / bound, 0)).round() * (bound / 127)).flatten(-2)


def linear(x, matrix):
    return (rounded_activations(x).double() @ rounded_weights(matrix).double().T).float()


def rms_norm(x, gain, epsilon):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain
