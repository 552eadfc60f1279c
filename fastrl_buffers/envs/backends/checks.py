"""The checks of envs that several backends share."""

from collections.abc import Sequence
from typing import Any

from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from ..options import Options
from ..row_schema import Spaces


def common_spaces(spaces: Sequence[Spaces]) -> Spaces:
    """Returns the first env's spaces, after checking that those of the other envs match them."""
    first_obs, first_action = spaces[0]
    for i, (obs, action) in enumerate(spaces[1:], 1):
        if not (is_space_dtype_shape_equiv(obs, first_obs) and action == first_action):
            raise ValueError(
                f"env {i} has the spaces {obs} and {action}, but env 0 has {first_obs} and {first_action}; "
                "wrap them to match"
            )
    return first_obs, first_action


def check_render_mode(envs: Sequence[Any], options: Options) -> None:
    """Raises an error if frames are to be recorded, and an env does not render them as arrays."""
    if not options.render:
        return
    for env in envs:
        mode = getattr(env, "render_mode", None)
        if mode != "rgb_array":
            raise ValueError(f"render=True needs envs made with render_mode='rgb_array', not {mode!r}")


def check_step_result(result: Any) -> Any:
    """Returns the result of `env.step`, after checking that it has gymnasium's five values."""
    if len(result) != 5:
        raise ValueError(
            f"env.step must return (obs, reward, terminated, truncated, info), not {len(result)} values; "
            "wrap an env of the old gym API with shimmy"
        )
    return result
