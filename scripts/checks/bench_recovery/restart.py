"""From SIGKILL to the next completed step, under Outlast, torchrun and NVIDIA's ft_launcher.

All three run the same trainer on two ranks. The baselines save to disk at every step and look at
their ranks every 0.1 s, so they neither repeat work nor notice late, and they need only one
launcher where Outlast has two nodes.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from outlast.run.journal import events as ev
from support.runs import Run, wait_for

from .common import ENDLESS, stop, table, target, warm_standbys

KILLS = 3
FT_LAUNCHER = ["nvidia-resiliency-ext==0.4.1", "defusedxml==0.7.1"]
Phases = tuple[float, float, float, float]


def kill_and_time(run: Run, pid: int) -> Phases:
    attempt, killed = run.events(ev.Launched)[-1].attempt + 1, time.time()
    os.kill(pid, signal.SIGKILL)
    # Watching the journal closely would take a core from what is being timed.
    while not any(step.attempt >= attempt for step in run.events(ev.Step)):
        assert run.process.poll() is None, run.output
        time.sleep(0.5)
    stepped = run.until_step(attempt=attempt).t
    launched, restored = run.events(ev.Launched)[-1].t, run.events(ev.Restored)[-1].t
    return launched - killed, restored - launched, stepped - restored, stepped - killed


def under_outlast(folder: Path) -> dict[str, list[Phases]]:
    times: dict[str, list[Phases]] = {"Outlast, standby warm": []}
    settings = ["toy", *ENDLESS, "cluster.nodes=2", "checkpoint.memory_every_steps=1"]
    with Run(folder / "warm") as run:
        run.start(*settings).until_step()
        for _ in range(KILLS):
            while warm_standbys(run) < 2:
                time.sleep(1)
            times["Outlast, standby warm"].append(kill_and_time(run, run.rank_pids()[1]))
        stop(run)
    # Each of these kills comes within a second or so of the last restart. The two cases take
    # turns, since they differ by less than a machine's speed drifts.
    cases = [("Outlast, standby not warm", "true"), ("Outlast, no standby", "false")]
    for turn, (name, standby) in enumerate([*cases, *reversed(cases)]):
        with Run(folder / f"cold-{turn}") as run:
            run.start(*settings, f"recovery.standby={standby}").until_step(3)
            kills = [kill_and_time(run, run.rank_pids()[1]) for _ in range(KILLS)]
            times.setdefault(name, []).extend(kills)
            stop(run)
    return times


def under_launcher(path: Path, launcher: list[str], environment: dict[str, str]) -> list[Phases]:
    options = ["--nproc-per-node=2", "--max-restarts=9", "--monitor-interval=0.1"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["-m", "outlast.train", "toy", f"run.dir={path}", *ENDLESS, "checkpoint.every_steps=1"]
    with Run(path) as run:
        run.spawn([*launcher, *options, *job], environment | {"GLOO_SOCKET_IFNAME": "lo"})
        run.until_step(3)
        times = []
        for _ in range(KILLS):
            (rank,) = wait_for(
                lambda: [p for p in run.processes() if p.environ().get("RANK") == "1"]
            )
            times.append(kill_and_time(run, rank.pid))
        return times


def measure(folder: Path) -> bool:
    packages = folder / "ft_launcher"
    install = [str(Path(sys.executable).with_name("uv")), "pip", "install", "--quiet", "--no-deps"]
    install += ["--python", sys.executable, "--compile-bytecode", "--target", str(packages)]
    subprocess.run([*install, *FT_LAUNCHER], check=True)
    # Only the launcher sees its packages: Megatron would import them, and start more slowly.
    ft = f"import sys; sys.path.append({str(packages)!r}); " + (
        "from nvidia_resiliency_ext.fault_tolerance.launcher import main; main()"
    )
    ft_options = ["--ignore-missing-fault-tol-cfg", "--ft-initial-rank-heartbeat-timeout=600"]
    times = under_outlast(folder) | {
        "torchrun --max-restarts": under_launcher(
            folder / "torchrun", [sys.executable, "-m", "torch.distributed.run"], {}
        ),
        "ft_launcher 0.4.1": under_launcher(
            folder / "ft", [sys.executable, "-c", ft, *ft_options], {"OMP_NUM_THREADS": "1"}
        ),
    }
    medians = {
        name: [median(phase) for phase in zip(*each, strict=True)] for name, each in times.items()
    }
    table(
        [
            "Seconds, median",
            "Notice, stop, import",
            "Groups, build, restore",
            "First step",
            "Total",
            "Each total",
        ],
        [[name, *medians[name], ", ".join(f"{t[-1]:.2f}" for t in times[name])] for name in times],
    )
    warm, unready, cold, *baselines = (each[-1] for each in medians.values())
    print(f"a standby that is not warm costs {unready / cold:.2f} times a cold start")
    return target(
        f"{min(baselines) / warm:.1f} times as fast as the better baseline (5)",
        min(baselines) >= 5 * warm,
    )
