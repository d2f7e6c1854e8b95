"""Study files, the planning of their runs, and local and Slurm execution."""
