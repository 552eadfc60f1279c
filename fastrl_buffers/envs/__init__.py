"""Steps envs, and turns what they return into the rows of the step stream. Start reading at `stepper.py`."""
