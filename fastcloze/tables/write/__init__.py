"""Result tables -> shards or one file, and back."""
