"""The LeRobot format: parquet tables, with camera frames as videos or as images."""
