"""The parsers that fuzz_parsers.py feeds, and how their inputs are made.

`parser` describes one parser and generates its inputs with the changes in `mutations`. Each of
`wire`, `lanes`, `cold` and `files` lists the parsers of one area, with valid samples. Everything
runs on the main thread, which the fuzzer's timers interrupt.
"""
