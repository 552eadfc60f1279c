"""From gymnasium envs to the step stream."""
