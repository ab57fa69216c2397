"""The environment variables of the controller and of each rank."""

import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from swift.ray import timeouts
from swift.ray.protocol import Cluster, Surroundings
from swift.ray.topology import Position

LOOPBACK = "127.0.0.1"
GROUP_MARK = "SWIFT_GROUP_ID"
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

FORWARDED = (
    *("NCCL_*", "GLOO_*", "TORCH_*", "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "PYTORCH_*", "TRITON_*", "CUBLAS_*"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "OMP_*", "MKL_*", "DS_*", "DEEPSPEED_*", "VLLM_*"),
    *("HF_*", "HUGGINGFACE_*", "TRANSFORMERS_*", "TOKENIZERS_*", "MODELSCOPE_*", "USE_HF"),
    *("WANDB_*", "SWANLAB_*", "SWIFT_*", "PYTHONHASHSEED"),
    *("MAX_PIXELS", "MIN_PIXELS", "IMAGE_*", "VIDEO_*", "FPS", "FPS_*"),
)

# An outer launcher's variables would give the ranks a second owner.
_LAUNCHERS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "NNODES"),
    *("NPROC_PER_NODE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_*", GROUP_MARK),
)


def capture(forward: Sequence[str]) -> Surroundings:
    """The driver's folder, import path and forwarded variables. `forward` adds names or patterns."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = None
    variables = {
        name: value
        for name, value in os.environ.items()
        if _matches(name, (*FORWARDED, *forward)) and not _matches(name, _LAUNCHERS)
    }
    return Surroundings(cwd, _import_path(), variables)


def hash_seed(variables: Mapping[str, str]) -> str:
    """One seed for all ranks, or they would walk the same set in different orders."""
    seed = variables.get("PYTHONHASHSEED", "")
    return seed if seed.isdecimal() else "0"


def for_controller(cluster: Cluster, folder: Path, gpus: Sequence[str] | None) -> dict[str, str]:
    """The controller's environment. A private cluster's processes inherit it, and its files go into `folder`."""
    variables = without_launchers(os.environ)
    variables.pop("RAY_ADDRESS", None)
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(_import_path())
    if token_path := variables.get("RAY_AUTH_TOKEN_PATH"):
        variables["RAY_AUTH_TOKEN_PATH"] = os.path.abspath(token_path)
    if not cluster.private:
        return variables

    # Ray asks cloud metadata addresses what it runs on, unless it finds this file in its home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    (folder / "token").write_text(secrets.token_hex(32))
    for name in ("RAY_AUTH_TOKEN", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
        variables.pop(name, None)
    bypass = ",".join(filter(None, [variables.get("no_proxy") or variables.get("NO_PROXY"), LOOPBACK, "localhost"]))
    return variables | {
        "HOME": str(folder),
        "SWIFT_REAL_HOME": os.path.expanduser("~"),
        "PYTHONUSERBASE": variables.get("PYTHONUSERBASE") or os.path.expanduser("~/.local"),
        "PYTHONHASHSEED": hash_seed(variables),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus or ()),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what binds Ray to loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        "RAY_TMPDIR": str(folder),
        "RAY_process_group_cleanup_enabled": "1",
        "RAY_worker_niceness": "0",  # By default any other process on the machine would starve the ranks.
        "no_proxy": bypass,
    }


def for_rank(position: Position, cores: int, forwarded: Mapping[str, str], private: bool) -> dict[str, str]:
    """Torchrun's variables but for the store's address, with the rank's devices and threads."""
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // position.local_world_size))}
    fixed = {
        "RANK": str(position.rank),
        "WORLD_SIZE": str(position.world_size),
        "LOCAL_RANK": str(position.local_rank),
        "LOCAL_WORLD_SIZE": str(position.local_world_size),
        "GROUP_RANK": str(position.node_rank),
        "GROUP_WORLD_SIZE": str(position.nodes),
        "CUDA_VISIBLE_DEVICES": ",".join(position.gpus),
        "PYTHONHASHSEED": hash_seed(forwarded),
    }
    if position.nodes == 1:
        # Otherwise they use the host name's address, which may be public, or unreachable from the host itself.
        interface = "lo" if sys.platform == "linux" else "lo0"
        (fixed if private else defaults).update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    if private:
        fixed["HOME"] = os.environ["SWIFT_REAL_HOME"]
    return {**defaults, **forwarded, **fixed}


def as_torchrun(variables: Mapping[str, str]) -> dict[str, str]:
    """What a script gets on top of a rank's variables."""
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": variables["RANK"],
        "ROLE_WORLD_SIZE": variables["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": variables[GROUP_MARK],
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        AGENT_STORE: "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        "DEEPSPEED_TIMEOUT": variables.get("DEEPSPEED_TIMEOUT", f"{timeouts.TORCH / 60:.0f}"),
    }


def without_launchers(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _matches(name, _LAUNCHERS)}


def apply(surroundings: Surroundings, variables: Mapping[str, str]) -> None:
    """Make this process a rank."""
    for name in [name for name in os.environ if _matches(name, ("TORCHELASTIC_*", "NPROC_PER_NODE", "NNODES"))]:
        del os.environ[name]
    os.environ.update(variables)
    sys.path[:] = dict.fromkeys([*filter(os.path.exists, surroundings.path), *sys.path])
    if surroundings.cwd is not None and os.path.isdir(surroundings.cwd):
        os.chdir(surroundings.cwd)


def _import_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path if os.path.exists(entry or "."))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
