"""Integrations with inference engines: the packages `vllm`, `sglang` and `transformers`.

Each package derives a contract from its engine's settings, and moves the engine's KV through a
`gpucache.Client`. A wrong option or an unsupported model raises while the engine starts. Once the
engine serves, trouble with the cache is only a miss. All three name their engine's weights by
their content, with weights.py. start_line.py has the line that vLLM and SGLang log at the start.

Each package exports its entry point lazily, so its other modules can be imported and tested where
the engine is not installed.
"""
