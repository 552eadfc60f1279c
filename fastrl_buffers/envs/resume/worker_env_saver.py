"""How the envs in an AsyncStepper's workers are saved and restored."""

import warnings

from ...core.pipe import State
from ..backends.base import Backend
from ..subprocess.backend import WorkerEnvs
from .env_saver import EnvSaver


class WorkerEnvSaver(EnvSaver):
    """Saves the statistics of the envs' normalisers, which the workers write to shared memory at every step.

    So a save never waits for a worker, and works when one is stuck or dead.
    """

    def __init__(self, workers: WorkerEnvs) -> None:
        super().__init__(())
        self.env_names = workers.env_names
        self._workers = workers
        self._normalisers = [report.class_names for report in workers.normalisers]  # For each lane.
        self.out_of_reach = sorted({name for report in workers.normalisers for name in report.unsaved})

    def _save_envs(self, envs: Backend, needs_reset: bool) -> State:
        saved_envs = super()._save_envs(envs, needs_reset)
        if any(self._normalisers):
            saved_envs |= {"normalisers": self._normalisers, "statistics": self._workers.statistics.copy()}
        return saved_envs

    def _load_envs(self, saved_envs: State) -> None:
        saved = saved_envs.get("normalisers", [])
        statistics = self._workers.statistics
        if saved == self._normalisers and saved_envs["statistics"].shape == statistics.shape:
            statistics[:] = saved_envs["statistics"]
        elif saved or any(self._normalisers):
            warnings.warn(
                f"the statistics of the envs' normalisers are not restored: the state has those of {_distinct(saved)}, "
                f"and the envs here need those of {_distinct(self._normalisers)}. It was saved with other wrappers, or "
                "by an older version",
                stacklevel=2,
            )


def _distinct(names_by_lane: list[list[str]]) -> list[str]:
    return sorted({name for names in names_by_lane for name in names})
