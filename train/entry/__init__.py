"""The ways in which a rank's process begins. None imports torch before it has to.

An agent starts `torchrun`, whose ranks run `supervised` or, for a user's own program, `script`.
With no agent, the user's torchrun runs `standalone`.
"""
