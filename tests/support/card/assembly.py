"""This reads what the assembler made of a kernel: its spills, and the instructions of its main loop."""

import re
import subprocess


def _tool(name, *arguments):
    from triton import knobs

    command = [getattr(knobs.nvidia, name).path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled(compiled):
    """Counts bytes on an NVIDIA card, and registers on an AMD one."""
    if compiled.is_amd:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", compiled.file("amdgcn").read_text())[1])
    usage = _tool("cuobjdump", "-res-usage", compiled.file("cubin"))
    return sum(int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("STACK", "LOCAL"))


def uses_tensor_cores(compiled):
    code = compiled.file("amdgcn" if compiled.is_amd else "ptx").read_text()
    return bool(re.search(r"mma\.|mma_async|wmma|mfma", code))


def main_loop(compiled):
    """Gives the machine's instructions, without their guards, in the loop that uses the tensor cores."""
    listing = _tool("nvdisasm", "--print-code", compiled.file("cubin"))
    lines = [label or code for label, code in re.findall(r"(\.L_x_\d+):|\*/\s+(?:@\S+ )?(.*?) ?;", listing)]
    loops = [
        [line for line in lines[lines.index(branch[1]) : end + 1] if not line.startswith(".")]
        for end, line in enumerate(lines)
        if (branch := re.match(r"BRA.*`\((.*)\)", line)) and branch[1] in lines[:end]
    ]
    (loop,) = (loop for loop in loops if any(line.startswith("HMMA") for line in loop))
    return loop
