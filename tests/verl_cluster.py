"""A Ray cluster of verl's environment, whose GPUs are only Ray's bookkeeping. It lasts until its input is closed."""

import sys

from rollout import cluster

if __name__ == "__main__":
    cluster.start_private(num_cpus=32, num_gpus=2)
    try:
        print(cluster.address(), flush=True)
        sys.stdin.read()
    finally:
        cluster.stop_private()
