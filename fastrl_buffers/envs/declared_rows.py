"""What an env's rows will hold, as far as its spaces and its stepper's arguments say. The env is never moved."""

from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from ..core.layout import Layout
from ..core.leaves import Field, Key, as_tensors
from ..core.steps import FINAL_OBS_MISSING, MARKS, next_key
from .backends.kinds import as_known_env
from .make import make_envs
from .options import Options
from .row_schema import RowSchema
from .stepper import Stepper

EnvOrStepper = str | gym.Env | VectorEnv | Stepper
_DEFAULTS = Options(first_env_id=0, info=None, float_dtype=torch.float32, device=None, action_from_info=None)


def declared_fields(env: EnvOrStepper) -> dict[Key, Field]:
    """Returns the fields of a stepper's rows, or of a default GymStepper's of an env. A policy's extras are unknown."""
    if isinstance(env, Stepper):
        fields = _fields_of(env._fb_backend.schema)
        for memory in env._fb_runner.memories:  # noqa: SLF001
            fields |= Layout.of(as_tensors(memory.columns())).fields
        return fields
    with ExitStack() as cleanup:  # It closes only an env that is made here, from an id.
        (known,) = make_envs([env], cleanup, False, as_known_env)
        if isinstance(known, VectorEnv):
            return _fields_of(RowSchema(1, (known.single_observation_space, known.single_action_space), _DEFAULTS))
        return _fields_of(RowSchema(1, (known.observation_space, known.action_space), _DEFAULTS))


def _fields_of(schema: RowSchema) -> dict[Key, Field]:
    obs = {leaf.key: np.zeros((0, *leaf.shape), leaf.dtype) for leaf in schema.observations.leaves}
    for key in schema.extra_obs:
        if key != "action_mask":
            raise ValueError(f"like is a stepper that records {key!r}, whose shape no space tells; pass its rows")
        obs[key] = np.zeros((0, *schema.reward_shape, schema.choices.size), np.bool_)
    arrays = obs | {next_key(key): array for key, array in obs.items()} | schema.lane_labels
    arrays |= {leaf.key: np.zeros((0, *leaf.shape), leaf.dtype) for leaf in schema.actions.leaves}
    arrays |= {key: default[None] for key, default in schema.info_defaults.items()}
    arrays["reward"] = np.zeros((0, *schema.reward_shape), np.float32)
    if FINAL_OBS_MISSING in schema.reserved:
        arrays[FINAL_OBS_MISSING] = np.zeros(0, np.bool_)
    tensors = schema.to_tensors(list(arrays), arrays.values())
    return MARKS.fields | Layout.of(tensors).fields
