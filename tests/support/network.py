"""Machines made of namespaces, on a bridge with no route out. Each has its own network, host name and mounts."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from commands import SWIFT, Command

from swift.system import processes

TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token-for-tests"}
RAY_PORT = 6379

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces and a bridge")
needs_nft = pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")


class Machine:
    def __init__(self, number):
        self.ip = f"10.77.0.{number + 1}"
        script = f"hostname machine-{number} && ip link set lo up && echo up && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid

    def prefix(self, cwd="/"):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={cwd}"]

    def sh(self, script):
        subprocess.run([*self.prefix(), "sh", "-ec", script], check=True)

    def swift(self, *words, cwd, env=None):
        return Command(*words, cwd=cwd, env=env, program=(*self.prefix(cwd), SWIFT))

    def start_ray(self, scratch, head, cpus=2, env=None):
        """As a user would, but told not to look for cloud metadata."""
        home = Path(tempfile.mkdtemp(dir=scratch, prefix=""))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        role = ["--head", "--include-dashboard=false"] if head is self else [f"--address={head.ip}:{RAY_PORT}"]
        words = [*role, f"--node-ip-address={self.ip}", f"--num-cpus={cpus}", f"--temp-dir={home}"]
        ray = Path(sys.executable).with_name("ray")
        variables = os.environ | TOKEN | {"HOME": str(home), "RAY_worker_niceness": "0"} | (env or {})
        command = [*self.prefix(), ray, "start", "--disable-usage-stats", *words]
        subprocess.run(command, env=variables, check=True, timeout=120, stdout=subprocess.DEVNULL)

    def processes(self):
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            try:
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == own:
                    found.append(process)
            except OSError:
                continue
        return found

    def crash(self):
        while left := self.processes():
            processes.kill(left)

    def cut_off(self):
        self.sh(
            "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
            "add chain inet cut out { type filter hook output priority 0; };"
            "add rule inet cut in iifname eth0 drop; add rule inet cut out oifname eth0 drop'"
        )

    def close(self):
        self.crash()
        self._holder.communicate()


@contextmanager
def machines(count):
    with ExitStack() as stack:
        switch, *made = [Machine(number) for number in (250, *range(count))]
        for machine in (switch, *made):
            stack.callback(machine.close)
        switch.sh("ip link add bridge0 type bridge && ip link set bridge0 up")
        for number, machine in enumerate(made):
            switch.sh(f"ip link add port{number} type veth peer name eth0 netns {machine.pid}")
            switch.sh(f"ip link set port{number} master bridge0 up")
            machine.sh(f"ip address add {machine.ip}/24 dev eth0 && ip link set eth0 up")
        yield made


def assert_nothing_is_left(*nodes):
    deadline = time.monotonic() + 15
    while (left := [process for node in nodes for process in node.processes()]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left
