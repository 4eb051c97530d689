"""`gpucache engine-spike`, which checks an engine's block ABI against what a server holds.

`abi_file` reads the contract that the user states. `command` compares it with the nearest stored
contract, and loads one block if they agree.
"""
