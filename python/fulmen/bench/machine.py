"""The hardware and software that a benchmark runs on."""

import datetime
import subprocess

import torch

import fulmen


def gpu_problem() -> str | None:
    """Why Fulmen can't be run from torch on the current GPU, or None if it can."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    name = _full_name("cuda")
    for device in fulmen.devices():
        if device.device == name:
            return None if device.backend else f"Fulmen has no backend for {name}: {device.problem}"
    return f"Fulmen does not see {name}; its backends are {', '.join(fulmen.built_backends())}"


def gpu_is_sound() -> bool:
    """Whether this process can still use the GPU.

    A kernel's fault makes every later call fail, and a broken capture every later random number.
    """
    try:
        torch.rand(1, device="cuda").item()
        # Dropped graphs leave memory that the next capture can't take back. Freeing it is slow.
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 4:
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _full_name(device: str) -> str:
    return "cpu" if device == "cpu" else f"cuda:{torch.cuda.current_device()}"


def device_name(device: str) -> str:
    """The processor behind "cpu" or "cuda", and the backend that Fulmen uses on it."""
    found = next(each for each in fulmen.devices() if each.device == _full_name(device))
    return f"{found.description}, backend {found.backend}"


def environment(devices: set[str]) -> dict[str, str]:
    """What a reader needs in order to repeat a run on these devices."""
    facts = {
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "Fulmen": fulmen.__version__,
        "torch": str(torch.__version__),
    }
    if "cuda" in devices:
        facts["GPU"] = device_name("cuda")
        facts["driver"] = _driver_version()
        facts["torch's CUDA"] = str(torch.version.cuda)
        facts["cuDNN"] = _cudnn_version()
    facts["CPU"] = device_name("cpu")
    facts["torch's threads"] = str(torch.get_num_threads())
    return facts


def _cudnn_version() -> str:
    try:
        number = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    except RuntimeError:  # The library that loaded isn't the one torch was built for.
        return "unusable"
    if number is None:
        return "none"
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return answer.stdout.partition("\n")[0].strip()
