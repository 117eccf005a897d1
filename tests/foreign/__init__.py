"""What lets other projects' trainers run on a CPU. Nothing here imports the project, so any environment can use it."""
