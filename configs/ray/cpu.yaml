# A runtime environment that gives a job configs/cpu.yaml. From the checkout's root:
#   ray job submit --address URL --runtime-env configs/ray/cpu.yaml -- python train.py
working_dir: . # Ray leaves out .git, .venv, and what .gitignore and .rayignore list
env_vars:
  ROLLOUT_CONFIG: configs/cpu.yaml
