"""This finds how much of one list of tokens another begins with."""


def shared_prefix(a: list[int], b: list[int]) -> int:
    """Finds the common prefix's length by bisection. Comparing slices is far quicker than a loop."""
    low = 0
    high = min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
