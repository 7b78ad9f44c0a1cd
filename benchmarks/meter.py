"""Run a command with its standard output discarded, and print its peak memory in MB.

A child process inherits its parent's peak RSS, so the parent must be this small process.
"""

import os
import subprocess
import sys

# An MPI rank needs the file descriptors of its launcher.
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, close_fds=False)
_, status, usage = os.wait4(process.pid, 0)
os.write(1, b"%d\n" % (usage.ru_maxrss * 1024 / 1e6))
sys.exit(bool(status))
