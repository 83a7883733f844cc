"""The native kernels' arithmetic in PyTorch, with exact sums where the kernels use 16-bit lanes."""

import torch


def rounded_weights(matrix):
    groups = matrix.float().unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).half().float()
    inverse = torch.where(scales > 0, 1 / scales, 0)
    return ((groups * inverse).clamp(-127, 127).round() * scales).flatten(-2)


def unpacked_int4(packed):
    """The int4 scales come from a search, so they are read back, as csrc/formats.h lays them out."""
    scales = packed[..., :32].contiguous().view(torch.float16).float()  # [panel][group][channel]
    pairs = packed[..., 32:].unflatten(-1, (8, 8, 4)).int()
    levels = torch.cat([pairs & 15, pairs >> 4], dim=-2) - 8  # [panel][group][input / 4][channel][input % 4]
    return (levels * scales[:, :, None, :, None]).permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)


def rounded_activations(x):
    blocks = x.unflatten(-1, (-1, 16))
    pairs = blocks.unflatten(-1, (8, 2)).sum(-1).abs().amax(-1)
    lanes = blocks.abs().unflatten(-1, (4, 2, 2)).sum((-3, -1)).amax(-1)
    least = torch.stack([blocks.abs().amax(-1), pairs, lanes / 2]).amax(0)[..., None] / 127
    unit = least.amax(-2, keepdim=True).clamp(min=1e-25) / 32000.5
    scales = ((least / unit).floor() + 1) * unit
    return ((blocks * (1 / scales)).round() * scales).flatten(-2)


def linear(x, rounded, gain=None, epsilon=0):
    """With a gain, an RMS norm comes first."""
    if gain is not None:
        return linear(x * gain, rounded) * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return (rounded_activations(x).double() @ rounded.double().T).float()
