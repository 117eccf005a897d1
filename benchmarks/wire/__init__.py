"""A simulation of NCCL syncs on H100s: the real plans and loops, on a virtual clock, with stand-ins for the rest."""
