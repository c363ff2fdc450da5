"""A network namespace with nothing but loopback, for tools that call outside hosts by themselves.

Each `run` gets a namespace of its own, so a server and its client must be started by the same command.
"""

import functools
import shutil
import subprocess
import sys

import pytest

# A new namespace has its loopback interface down. This sets it up (SIOCSIFFLAGS, IFF_UP), since `ip` may be missing.
_ENTER = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def isolated(command):
    """The command line that runs `command` in a new namespace. Skips the test where the system refuses one."""
    if (prefix := _prefix()) is None:
        pytest.skip("this system does not allow a network namespace (unshare --net)")
    return [*prefix, *map(str, command)]


def run(command, timeout=600, **options):
    """`subprocess.run` in a new namespace, with the output captured as text."""
    return subprocess.run(isolated(command), capture_output=True, text=True, timeout=timeout, **options)


@functools.cache
def _prefix():
    if unshare := shutil.which("unshare"):
        for flags in (["--net"], ["--net", "--map-root-user"]):  # for root, and for other users
            prefix = [unshare, *flags, sys.executable, "-I", "-S", "-c", _ENTER]
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return None
