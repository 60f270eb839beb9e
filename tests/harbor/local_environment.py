"""A Harbor environment without containers: a root folder, mounts and process ids of its own, over the host's programs.

It runs in Harbor's Python, as the root of the user namespace that `make test-harbor` makes.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult

OWN_FOLDERS = ("app", "logs/agent", "logs/verifier", "logs/artifacts", "root", "tmp")
CODEX = Path(sys.prefix).parent / "npm/node_modules/@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl"
SHARED = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/usr", sys.base_prefix, sys.prefix, CODEX)
HOLDER = """
set -e; root=$1; shift
for path; do if [ -e "$path" ]; then mkdir -p "$root$path"; mount --rbind "$path" "$root$path"; fi; done
echo ready; read -r never
"""
PATH = f"{sys.prefix}/bin:{CODEX}/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class LocalEnvironment(BaseEnvironment):
    """A task's `environment` folder becomes /app. A file there makes it fail: `wont-start`, `silent` or `dies`."""

    holder = None

    @staticmethod
    def type():
        return "local"

    def _validate_definition(self):
        assert self.environment_dir.is_dir()

    async def start(self, force_build):
        if (self.environment_dir / "wont-start").exists():
            raise OSError("no room for another sandbox")
        self.root = Path(tempfile.mkdtemp(prefix="sandbox-"))
        for folder in OWN_FOLDERS:
            (self.root / folder).mkdir(parents=True)
        await self.upload_dir(self.environment_dir, "/app")
        unshare = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", HOLDER, "sh")
        pipe = asyncio.subprocess.PIPE
        self.holder = await asyncio.create_subprocess_exec(*unshare, self.root, *SHARED, stdin=pipe, stdout=pipe)
        assert await self.holder.stdout.readline() == b"ready\n"

    async def stop(self, delete):
        if self.holder:
            self.holder.stdin.close()  # The first process of the namespace ends, and with it all the others.
            await self.holder.wait()
            self.holder = None
            shutil.rmtree(self.root)  # Out here nothing is mounted in it.

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        if "/tests/" in command and (self.environment_dir / "dies").exists():
            raise OSError("the sandbox is gone")
        if "mini-swe-agent.txt" in command and (self.environment_dir / "silent").exists():
            raise TimeoutError("the sandbox doesn't answer")
        namespaces = f"/proc/{self.holder.pid}/ns"
        enter = ("nsenter", f"--mount={namespaces}/mnt", f"--pid={namespaces}/pid_for_children", "chroot", self.root)
        shell = ("env", "--chdir", cwd or "/app", "bash", "-c", command)
        environment = {"PATH": PATH, "HOME": "/root", "LANG": "C.UTF-8"} | (self._merge_env(env) or {})
        # Files, since tmux's server would keep a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            process = await asyncio.create_subprocess_exec(
                *enter, *shell, env=environment, stdin=asyncio.subprocess.DEVNULL, stdout=out, stderr=errors
            )
            status = await asyncio.wait_for(process.wait(), timeout_sec)
            out.seek(0)
            errors.seek(0)
            return ExecResult(stdout=out.read().decode(), stderr=errors.read().decode(), return_code=status)

    def outside(self, path):
        return self.root / str(path).lstrip("/")

    async def upload_file(self, source_path, target_path):
        self.outside(target_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source_path, self.outside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self.outside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self.outside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self.outside(source_dir), target_dir, dirs_exist_ok=True)
