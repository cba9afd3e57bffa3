"""Decides where work runs: which nodes take which ranks, and which cores each rank gets.

`discovery` finds the switches, in one of Slurm's `formats`. `placement` weighs a layout's `flows`,
and has `partition` split them between the switches. `numa` binds ranks to cores.
"""
