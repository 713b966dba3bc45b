"""The shell scripts, with stand-ins for the launchers that print what they were given."""

import os
import subprocess
from pathlib import Path

LAUNCH = Path(__file__).parents[2] / "launch"


def arguments_of(launcher, folder, command, **variables):
    (folder / launcher).write_text('#!/bin/sh\n[ "$1" = --version ] && echo "Open MPI" || printf "%s\\n" "$@"\n')
    (folder / launcher).chmod(0o755)
    env = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", **variables}
    return subprocess.check_output(command, env=env, text=True).splitlines()


def test_mpirun_gets_each_hosts_slots_and_the_variables_that_matter(tmp_path):
    command = [LAUNCH / "mpirun.sh", "4", "python", "my data; $(x).txt"]
    given = arguments_of("mpirun", tmp_path, command, HOSTS="a,b", NCCL_DEBUG="INFO", OTHER="1")
    assert given[:6] == ["-np", "8", "--bind-to", "none", "-host", "a:4,b:4"]
    assert given[6:] == ["-x", "NCCL_DEBUG", "-x", "PATH", "python", "my data; $(x).txt"]


def test_srun_gets_the_jobs_cores_and_the_command(tmp_path):
    command = [LAUNCH / "slurm.sh", "python", "my data.txt"]
    given = arguments_of("srun", tmp_path, command, SLURM_JOB_ID="1", SLURM_CPUS_PER_TASK="6")
    assert given == ["--kill-on-bad-exit=1", "--cpus-per-task=6", "python", "my data.txt"]
