"""The connector's part in vLLM's scheduler, whose thread runs all of it.

scheduler.py makes each step's plan. request_state.py derives each request's keys, and loads.py and
saves.py fill in the plan. groups.py says which blocks make a hit, and costs.py how much of it pays.
"""
