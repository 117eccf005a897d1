# A runtime environment that gives a job configs/h100-8-colocated.yaml. Not run on a GPU. From the checkout's root:
#   ray job submit --address URL --runtime-env configs/ray/h100-8-colocated.yaml --entrypoint-num-gpus 8 -- python train.py
working_dir: . # Ray leaves out .git, .venv, and what .gitignore and .rayignore list
env_vars:
  ROLLOUT_CONFIG: configs/h100-8-colocated.yaml
