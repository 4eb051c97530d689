"""The connector's part in vLLM's scheduler, whose thread runs all of it.

scheduler.py makes each step's plan. request_state.py derives each request's keys from the name of
the weights, which naming.py takes from the workers through engine_core.py. old_kv.py knows
which requests build on what earlier weights computed.

lookups.py looks requests up, also among the first release's blocks (fallback.py), and loads.py
decides what each loads. groups.py says which blocks make a hit, and costs.py how much of it pays.

saves.py turns accepted steps into saves, with the windows and states that resume_points.py chooses.
save_queue.py keeps each save, and any pages that it holds, until every worker has reported it.
hand_over.py has the rules for a prompt that one engine computes for another, and controls.py
reads what a request's caller asks for. figures.py gathers what vLLM logs and serves as metrics.
routers.py passes the weights' name and each request that ends to the package `routers`.
"""
