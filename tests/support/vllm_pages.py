"""vLLM's KV tensors, made without vLLM. tests/engines/vllm compares them with vLLM's own."""

AXES = "LBHNC"  # layers, the kernel's pages, heads, tokens, content
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]  # in memory, outermost first
# An order, and how many of the kernel's pages make a block. vLLM splits blocks in two orders only.
CASES = [*((order, 1) for order in ORDERS), ("LBHNC", 2), ("LBNHC", 2)]


def arranged(memory, order, shape):
    """Flat bytes that lie in `order`, seen as vLLM shows them: in `AXES`, of this shape."""
    in_memory = memory.view([shape[AXES.index(axis)] for axis in order])
    return in_memory.permute([order.index(axis) for axis in AXES])
