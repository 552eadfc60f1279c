"""The measurements of speed, memory and learning whose results are in docs/performance.md.

A run fails if a result falls below its floor, or a cost rises above its ceiling. These bounds guard against
regressions. A floor on a ratio of speeds is about 60% of the ratio on a fast host: a busy machine can take a third
off a ratio, and a job that becomes twice as slow fails.
"""
