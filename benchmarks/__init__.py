"""The measurements of speed, memory and learning whose results are in docs/performance.md.

A run fails if a result falls below its floor, or a cost rises above its ceiling. These bounds guard against
regressions. Most floors on a ratio of speeds are 65% to 90% of the ratio on a fast host, which leaves room for noise,
and a job that becomes twice as slow fails.
"""
