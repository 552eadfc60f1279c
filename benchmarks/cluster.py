"""`make cluster`: actors and shards on two Ray nodes of this machine, of which one is killed in mid-run."""

import sys
import tempfile
import warnings
from itertools import islice

import ray
import torch
from ray.cluster_utils import Cluster

import fastrl_buffers as fb
from fastrl_buffers.distributed.cluster import on_loopback

from .harness import Table


def node_number() -> int:
    return int(ray.get_runtime_context().get_node_id()[:15], 16)


def make_pipe(first_env_id: int) -> fb.Pipe:
    node = node_number()

    def policy(obs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"action": torch.randint(2, (len(obs),)), "node": torch.full((len(obs),), node)}

    return fb.GymStepper("CartPole-v1", policy, num_envs=4, seed=0, first_env_id=first_env_id)


def run(cluster: Cluster, second: object, folder: str) -> dict[str, bool]:
    limiter = fb.RateLimiter(1, band=512)
    buffer = fb.ShardedBuffer(1_000_000, num_shards=4, unit=fb.Sequences(4), limiter=limiter)
    stepper = fb.RayStepper(make_pipe, num_actors=4, chunk_size=64)
    with buffer, fb.RayReplay(stepper, buffer, 64) as pipe, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", RuntimeWarning)
        while len(buffer) < 5000 or len(buffer[:]["env_id"].unique()) < 16:
            next(pipe)
        fb.save(pipe, folder)
        saved, nodes = buffer.sizes(), buffer[:]["node"].unique()
        list(islice(pipe, 50))
        cluster.remove_node(second, allow_graceful=False)
        batches = list(islice(pipe, 100))
        while len(buffer[:][buffer[:]["node"] == node_number()]["env_id"].unique()) < 16:
            batches += islice(pipe, 100)
        rows, drawn = buffer[:], torch.cat(batches)
        print(*(warning.message for warning in told), sep="\n")
        places = torch.stack([rows["env_id"], rows["episode_id"], rows["step_id"]], 1)
        return {
            "both nodes had actors": len(nodes) == 2,
            "the dead actors were restarted": stepper.restarts > 0,
            "the lost shards were restored": 0 < buffer.losses == sum("is back at" in str(w.message) for w in told),
            "no shard has fewer rows than were saved": all(now >= then for now, then in zip(buffer.sizes(), saved)),
            "no row is there twice": len(places.unique(dim=0)) == len(rows),
            "no sequence crosses a break": torch.equal(drawn["next_obs"][:, :-1], drawn["obs"][:, 1:]),
        }


def main() -> None:
    with on_loopback(), tempfile.TemporaryDirectory() as folder:
        node = {"num_cpus": 1, "object_store_memory": 200_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            ray.init(cluster.address)
            second = cluster.add_node(**node)
            cluster.wait_for_nodes()
            results = run(cluster, second, folder)
        finally:
            ray.shutdown()
            cluster.shutdown()
    table = Table("After a node was killed", ("check", "holds"))
    for check, holds in results.items():
        table.row(check, Table.verdict("yes", holds))
    sys.exit(Table.failed)


if __name__ == "__main__":
    main()
