"""read -> encode -> bucket -> run -> write. `pipeline.stream` shows the whole path."""
