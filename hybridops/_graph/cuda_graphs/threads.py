"""What a capture needs of the program's threads, and of autograd's."""

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

import torch

# A thread whose innermost frame is in one of these is waiting.
_WAITING = "threading", "queue", "selectors", "concurrent.futures.thread"


def _may_use_gpu(innermost: FrameType) -> bool:
    if innermost.f_globals.get("__name__") in _WAITING:
        return False
    for frame, _ in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        is_helper = module.startswith(("torch.", "hybridops.")) and ".nn." not in module
        if "torch" in frame.f_globals and not is_helper:
            return True
    return False


def others_are_idle() -> bool:
    """During a capture, another thread would fail to wait for the GPU, or to draw numbers there."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle would hold all our callers' variables
    return not any(map(_may_use_gpu, frames.values()))


def on_autograds_thread(device: torch.device, work: Callable[[], None]) -> None:
    """Where backward runs. Torch keeps cuDNN's plans and cuBLAS's handles for each thread."""
    with torch.enable_grad():
        leaf = torch.empty(0, device=device, requires_grad=True)
        root = leaf.view(0)
        root.register_hook(lambda _: work())
        torch.autograd.grad(root, leaf, leaf.detach())
