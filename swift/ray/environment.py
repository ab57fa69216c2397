"""The environment variables of the controller and of each rank."""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from swift.ray import timeouts
from swift.ray.context import NODE_IP, NODE_NAME
from swift.ray.protocol import Cluster, DriverEnvironment, Script
from swift.ray.topology import ActorLocation, Position

LOOPBACK = "127.0.0.1"
GROUP_MARK = "SWIFT_GROUP_ID"
_NODE_FILE = "SWIFT_NODE_FILE"
_LONGEST_TEMP_ROOT = 24  # Ray's sockets lie 80 characters below it, and a socket's path ends at 107.
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

FORWARDED = (
    *("NCCL_*", "GLOO_*", "TORCH_*", "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "PYTORCH_*", "TRITON_*", "CUBLAS_*"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "OMP_*", "MKL_*", "DS_*", "DEEPSPEED_*", "VLLM_*"),
    *("HF_*", "HUGGINGFACE_*", "TRANSFORMERS_*", "TOKENIZERS_*", "MODELSCOPE_*", "USE_HF"),
    *("WANDB_*", "SWANLAB_*", "SWIFT_*", "PYTHONHASHSEED"),
    *("MAX_PIXELS", "MIN_PIXELS", "IMAGE_*", "VIDEO_*", "FPS", "FPS_*"),
)

# An outer launcher's variables would give the ranks a second rendezvous, so they are never passed on.
_LAUNCHERS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "NNODES"),
    *("NPROC_PER_NODE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_*", GROUP_MARK),
)


@dataclass(frozen=True)
class Node:
    """The environment in which a node's command was typed, or else that of its Ray."""

    rank: int | None
    variables: dict[str, str]

    @property
    def forwarded(self) -> dict[str, str]:
        own = self.variables.items() if self.rank is not None else ()
        return {name: value for name, value in own if _matches(name, (*FORWARDED, "HOME"))}


def of_node() -> Node:
    if path := os.environ.get(_NODE_FILE):
        return Node(**json.loads(Path(path).read_bytes()))
    return Node(None, without_launchers(os.environ))


def private_folder() -> Path:
    root = os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    usable = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT and os.access(root, os.W_OK)
    return Path(tempfile.mkdtemp(prefix="swift-", dir=root if usable else "/tmp"))


def capture(forward: Sequence[str]) -> DriverEnvironment:
    """Returns the driver's folder, import path and forwarded variables. `forward` adds names or patterns."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = None
    variables = {
        name: value
        for name, value in os.environ.items()
        if _matches(name, (*FORWARDED, *forward)) and not _matches(name, _LAUNCHERS)
    }
    path = _import_path()
    libraries = tuple(entry for entry in path if Path(entry).name in ("site-packages", "dist-packages"))
    return DriverEnvironment(cwd, path, variables, libraries)


def hash_seed(variables: Mapping[str, str]) -> str:
    """All ranks need one seed, or they would iterate over the same set in different orders."""
    seed = variables.get("PYTHONHASHSEED", "")
    return seed if seed.isdecimal() else "0"


def for_controller(cluster: Cluster, folder: Path, gpus: Sequence[str] | None) -> dict[str, str]:
    """Returns the controller's environment. A private cluster inherits it, and keeps its files in `folder`."""
    if cluster.private:
        # Despite its name, this is what binds Ray to loopback.
        return _for_own_ray(folder, gpus, secrets.token_hex(32)) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables = _for_any_ray()
    if token_path := variables.get("RAY_AUTH_TOKEN_PATH"):
        variables["RAY_AUTH_TOKEN_PATH"] = os.path.abspath(token_path)
    if cluster.node_ip:
        variables.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        variables.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    return variables | cluster.variables


def for_node(folder: Path, rank: int, gpus: Sequence[str], token: str) -> dict[str, str]:
    """Returns the environment of one node's Ray, in a cluster that a job's nodes form."""
    (folder / "node.json").write_text(json.dumps({"rank": rank, "variables": without_launchers(os.environ)}))
    own = {_NODE_FILE: str(folder / "node.json"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    return _for_own_ray(folder, gpus, token) | own


def _for_any_ray() -> dict[str, str]:
    variables = without_launchers(os.environ)
    variables.pop("RAY_ADDRESS", None)
    variables["PYTHONPATH"] = os.pathsep.join(_import_path())
    return variables | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


def _for_own_ray(folder: Path, gpus: Sequence[str] | None, token: str) -> dict[str, str]:
    # Ray asks cloud metadata addresses what it runs on, unless it finds this file in its home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    (folder / "token").write_text(token)
    variables = _for_any_ray()
    for name in ("RAY_AUTH_TOKEN", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
        variables.pop(name, None)
    bypass = ",".join(filter(None, [variables.get("no_proxy") or variables.get("NO_PROXY"), LOOPBACK, "localhost"]))
    return variables | {
        "HOME": str(folder),
        "SWIFT_REAL_HOME": os.path.expanduser("~"),
        "PYTHONUSERBASE": variables.get("PYTHONUSERBASE") or os.path.expanduser("~/.local"),
        "PYTHONHASHSEED": hash_seed(variables),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus or ()),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        "RAY_TMPDIR": str(folder),
        "RAY_process_group_cleanup_enabled": "1",
        "RAY_worker_niceness": "0",  # By default any other process on the machine would starve the ranks.
        "no_proxy": bypass,
    }


def for_rank(
    position: Position, location: ActorLocation, forwarded: Mapping[str, str], private: bool
) -> dict[str, str]:
    """Returns torchrun's variables, except for the store's address, and the rank's devices and threads."""
    defaults = {"OMP_NUM_THREADS": str(max(1, location.cores // position.local_world_size))}
    fixed = {
        "RANK": str(position.rank),
        "WORLD_SIZE": str(position.world_size),
        "LOCAL_RANK": str(position.local_rank),
        "LOCAL_WORLD_SIZE": str(position.local_world_size),
        "GROUP_RANK": str(position.node_rank),
        "GROUP_WORLD_SIZE": str(position.nodes),
        "CUDA_VISIBLE_DEVICES": ",".join(position.gpus),
        "PYTHONHASHSEED": hash_seed(forwarded),
        NODE_NAME: location.name,
        NODE_IP: location.ip,
    }
    if position.nodes == 1:
        # Otherwise they use the host name's address, which may be public, or unreachable from the host itself.
        interface = "lo" if sys.platform == "linux" else "lo0"
        (fixed if private else defaults).update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    elif location.interface:  # Ray's own traffic has shown that this interface works.
        defaults["GLOO_SOCKET_IFNAME"] = location.interface
    if private:
        fixed["HOME"] = os.environ["SWIFT_REAL_HOME"]
    return {**defaults, **forwarded, **location.variables, **fixed}


def as_torchrun(variables: Mapping[str, str], script: Script) -> dict[str, str]:
    """Returns the variables that a script gets on top of a rank's."""
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": variables["RANK"],
        "ROLE_WORLD_SIZE": variables["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": variables[GROUP_MARK],
        "TORCHELASTIC_RESTART_COUNT": str(script.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(script.max_restarts),
        AGENT_STORE: "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        "DEEPSPEED_TIMEOUT": variables.get("DEEPSPEED_TIMEOUT", f"{timeouts.TORCH / 60:.0f}"),
    }


def without_launchers(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _matches(name, _LAUNCHERS)}


def apply(driver_env: DriverEnvironment, variables: Mapping[str, str]) -> None:
    """Make this process a rank."""
    for name in [name for name in os.environ if _matches(name, ("TORCHELASTIC_*", "NPROC_PER_NODE", "NNODES"))]:
        del os.environ[name]
    os.environ.update(variables)
    # A node's own installed packages come before the driver's, which it may see through a shared file system.
    code = [entry for entry in driver_env.path if entry not in driver_env.libraries and os.path.exists(entry)]
    sys.path[:] = dict.fromkeys([*code, *sys.path, *filter(os.path.exists, driver_env.libraries)])
    if driver_env.cwd is not None and os.path.isdir(driver_env.cwd):
        os.chdir(driver_env.cwd)


def _import_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(entry) for entry in sys.path if os.path.exists(entry or "."))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
