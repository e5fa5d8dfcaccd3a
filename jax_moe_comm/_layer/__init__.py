"""The MoE layer. A token goes through these files in turn:

layer.py           `Layer` checks the call
tokens.py          splits the batch over the devices
forward.py         on each device: the router, then `routed_experts`, then the shared experts
routed.py          `routed_experts`: balance, dispatch, the rank's experts, and combine
local_experts.py   the experts' matmuls
"""
