"""A weight sync. Start reading at `coordinator`. The other parties are `trainer`, `engine` and `worker`."""
