"""`evaluate`, with the scores that it returns and the video that it can make."""
