"""Time lvmodels beside whichever peers are installed, and print a Markdown table.

    python benchmarks/run.py [WORKLOAD ...] [--threads 2] [--no-peers]

Times are medians from the data frame to standard errors. Loss is the distance in log-likelihood
from the true maximum; a peer with a loss under 1 counts as accurate.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import WORKLOADS

HERE = Path(__file__).parent
R_PEERS = {"mmrm", "lme4", "lmerTest", "clmm", "glmmTMB", "rmirt", "lavaan", "jags"}
R_PEERS |= {"inflated", "lavaan_groups", "multipleGroup"}
THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"
ROUNDS, ROUNDS_PATIENCE = 3, 20  # no further round starts after so many seconds


def run(folder, step, threads):
    """A step's report with its peak memory, or None if it could not run."""
    name, *options = step.split(":")
    program = (
        ["Rscript", HERE / "peers.R"] if name in R_PEERS else [sys.executable, HERE / "job.py"]
    )
    if not shutil.which(program[0]):
        return None
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    with open(folder / "out", "w+") as out, open(folder / "errors", "w+") as errors:
        child = subprocess.Popen(
            [*program, folder, name, *options], stdout=out, stderr=errors, env=environment
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        print(f"{step} failed: {(folder / 'errors').read_text()[-300:]}", file=sys.stderr)
        return None
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return json.loads((folder / "out").read_text().splitlines()[-1]) | {"megabytes": megabytes}


def quickest_rounds(folder, steps):
    """Each contender's quickest report. They take turns, since a machine's speed drifts."""
    best, start = {}, time.perf_counter()
    for _ in range(ROUNDS):
        for step, threads in steps.items():
            if report := run(folder, step, threads):
                best[step] = min(best.get(step, report), report, key=lambda one: one["seconds"])
        if time.perf_counter() - start > ROUNDS_PATIENCE:
            break
    return best


def compare(workload, threads, with_peers, versions):
    """The table's rows for one workload. Peers get the first number of threads."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = run(folder, f"write:{workload}", 1)["size"]
        steps = {f"ours:{count}": count for count in threads}
        steps |= dict.fromkeys(WORKLOADS[workload][1].split() if with_peers else (), threads[0])
        peers = quickest_rounds(folder, steps)
        ours = [peers.pop(f"ours:{count}") for count in threads]
        (folder / "reports.json").write_text(json.dumps({"ours": ours[0], **peers}))
        losses = run(folder, "losses", threads[0])["losses"]
    versions.update({peer.split(":")[0]: report["version"] for peer, report in peers.items()})
    left = [workload, size, *(f"{report['seconds']:.3g}" for report in ours)]
    left += [f"{ours[0]['megabytes']:.0f}", f"{losses['ours']:.3f}"]
    for peer, report in peers.items():
        ratio = f"{report['seconds'] / ours[0]['seconds']:.1f}x"
        right = [
            peer,
            f"{report['seconds']:.3g}",
            f"{report['megabytes']:.0f}",
            f"{losses[peer]:.3f}",
        ]
        yield [*left, *right, ratio]
        left = [""] * len(left)
    if not peers:
        yield left + [""] * 5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    header = ["Workload", "Frame", *(f"Ours, {count} thr. (s)" for count in arguments.threads)]
    header += ["MB", "Loss", "Peer", "Peer (s)", "Peer MB", "Peer loss", "Ratio"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    versions = {}
    for workload in arguments.workloads or WORKLOADS:
        for row in compare(workload, arguments.threads, not arguments.no_peers, versions):
            print("| " + " | ".join(row) + " |", flush=True)
    print("\nPeers: " + ", ".join(f"{name} {version}" for name, version in versions.items()))


if __name__ == "__main__":
    main()
