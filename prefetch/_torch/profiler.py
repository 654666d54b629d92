"""Torch's profiler, started and stopped on an inference thread."""

import torch
from torch.profiler import ProfilerActivity


class Profiler:
    def __init__(self, cuda: bool, all_threads: bool) -> None:
        # A second profiler in the process would crash it.
        if torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("torch's profiler is already running in the engine's process")
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cuda else [])]
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=all_threads)
        self._profile = torch.profiler.profile(activities=activities, experimental_config=config)
        self._profile.start()

    def stop(self, path: str | None) -> None:
        self._profile.stop()
        if path is not None:
            self._profile.export_chrome_trace(path)
