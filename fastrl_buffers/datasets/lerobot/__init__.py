"""The LeRobot format: parquet tables, with videos or images."""
