"""Handing freed memory back to the system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """Have glibc hand back the gaps that freed tensors left between living ones.

    Activations are too large to fill them, so they would add to the next peak.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
