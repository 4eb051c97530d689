"""vLLM's real scheduler, cache planner, tensors and connector hooks around a toy model.

The toy's KV for a token is a hash of everything that may decide it. Each forward pass checks every
byte that its attention would read, so a wrong block fails the test at once.
"""

import collections
import hashlib
import itertools
import time
from dataclasses import dataclass, field

import numpy as np
import torch
import toy_configs
from toy_core import CoreProcess
from toy_rank import ToyRank, sent
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

HANG_LIMIT_S = 120
_ids = itertools.count()


class WrongBytes(AssertionError):
    pass


@dataclass
class Job:
    request: Request
    tokens: list[int]
    parameters: dict | None = None  # the `kv_transfer_params` of its answer
    computed: list[int] = field(default_factory=list)  # positions, in the order of computing

    @property
    def hit(self):
        return self.computed[0]


class ToyEngine:
    def __init__(
        self,
        layers=("full", "full"),
        *,
        options,
        worker_options=(),
        pages=200,
        tp=1,
        pp=1,
        layout="LBHNC",
        kernel_tokens=None,
        backend="TOY",
        overlap=False,
        changes=(),
        weights=0,
        core=CoreProcess,
        beside=None,
    ):
        changes = {
            "cache_config.num_gpu_blocks_override": pages,
            "cache_config.kv_cache_layout": layout,
            "parallel_config.tensor_parallel_size": tp,
            "parallel_config.pipeline_parallel_size": pp,
            "parallel_config.worker_cls": "toy_rank.ToyWorker",
            "scheduler_config.async_scheduling": overlap,
            **dict(changes),
        }
        if "mamba" in layers and toy_configs.IS_0_32:
            changes["cache_config.mamba_cache_mode"] = "align"
        config = toy_configs.engine_config(options, changes)
        if beside:
            toy_configs.under_multi_connector(
                config, kv_connector=beside.__name__, kv_connector_module_path=beside.__module__
            )
        self._kinds = {f"model.layers.{i}.attn": kind for i, kind in enumerate(layers)}
        stages = np.array_split(list(self._kinds), pp)
        held = [{str(n): toy_configs.layer(self._kinds[n]) for n in stage} for stage in stages]
        held = [stage for stage in held for _ in range(tp)]
        plans, plan = toy_configs.cache_plans(config, held)
        config.cache_config.num_gpu_blocks = plan.num_blocks
        block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        plan.hash_block_size, plan.cache_hit_alignment_tokens = hashed, block
        self.ranks = []
        for number, own_plan in enumerate(plans):
            own_config = toy_configs.rank_config(config, number, held[number], backend)
            own_config.kv_transfer_config.kv_connector_extra_config.update(worker_options)
            self.ranks.append(ToyRank(own_config, own_plan, layout, kernel_tokens, weights))
        self.core = core(config, plan, self.ranks, block_size=block, hash_block_size=hashed)
        self.scheduler = self.core.scheduler
        self.handshakes = {
            divmod(n, tp): sent(rank.connector.get_handshake_metadata())
            for n, rank in enumerate(self.ranks)
        }
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(self.handshakes)
        self._aggregator = KVOutputAggregator(len(self.ranks))
        hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_function)
        self._hasher = kv_cache_utils.get_request_block_hasher(hashed, hash_function)
        self.checks_bytes = True
        self._jobs, self._under_way, self._depth = {}, collections.deque(), 1 + overlap

    def write_weights(self, weights):
        """Changes them as a program with the tensors does, so that nobody is told."""
        for rank in self.ranks:
            rank.worker.model.weight.fill_(weights)

    def add(self, prompt, new_tokens=1, sampling=(), **request_fields):
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **dict(sampling))
        request = Request(
            f"r{next(_ids)}",
            list(prompt),
            params,
            None,
            block_hasher=self._hasher,
            **request_fields,
        )
        self._jobs[request.request_id] = job = Job(request, list(prompt))
        self.scheduler.add_request(request)
        return job

    def generate(self, prompt, new_tokens=1, **arguments):
        job = self.add(prompt, new_tokens, **arguments)
        self.run()
        assert job.request.num_output_tokens == new_tokens
        return job

    def run(self, until=None):
        """Step until the engine is idle, as vLLM judges that."""
        give_up = time.monotonic() + HANG_LIMIT_S
        while not until() if until else self.scheduler.has_requests() or self._under_way:
            assert time.monotonic() < give_up, "the engine is stuck"
            if not self.step():
                time.sleep(0.001)

    def step(self):
        tokens = self.launch()
        while len(self._under_way) >= (self._depth if tokens else 1):
            self.collect()
        return tokens

    def launch(self):
        """Schedule and run a step, but leave its output with the ranks."""
        step = self.scheduler.schedule()
        step.kv_connector_metadata = sent(step.kv_connector_metadata)
        self._under_way.append((step, self._execute(step)))
        self.poll()
        return step.total_num_scheduled_tokens

    def poll(self):
        for rank in self.ranks:
            rank.poll()

    def collect(self):
        """Give the scheduler the output of the oldest step that was launched."""
        step, outputs = self._under_way.popleft()
        output = self._aggregator.aggregate([get() for get in outputs])
        for answers in self.scheduler.update_from_output(step, output).values():
            for each in answers.outputs:
                self._jobs[each.request_id].parameters = each.kv_transfer_params

    def contracts(self):
        return [each for found in self.handshakes.values() for each in found.contracts.values()]

    def keys(self, contract, request):
        weights = self.scheduler.connector._scheduler._requests.weights
        return contract.keys_from_hashes(weights + each for each in request.block_hashes)

    def holds_nothing(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.get_num_free_blocks() == pool.num_gpu_blocks - 1 and not self.scheduler.requests

    def close(self):
        for connector in [self.scheduler.connector, *(rank.connector for rank in self.ranks)]:
            connector.shutdown()

    def _execute(self, step):
        if not step.total_num_scheduled_tokens:
            return [rank.run_without_forward(step) for rank in self.ranks]
        for rank in self.ranks:
            rank.before_forward(step)
        counts = step.num_scheduled_tokens
        sampled = [self._forward(self._jobs[each], count) for each, count in counts.items()]
        return [rank.after_forward(step, sampled) for rank in self.ranks]

    def _forward(self, job, count):
        request, cache = job.request, self.scheduler.kv_cache_manager
        stop = request.num_computed_tokens
        start, tables = stop - count, cache.get_block_ids(request.request_id)
        job.computed += range(start, stop)
        adapter = request.lora_request and request.lora_request.lora_name
        weights = [int(rank.worker.model.weight) for rank in self.ranks]
        running, chain = hashlib.sha256(f"{weights} {adapter}".encode()), []
        for token in job.tokens[:stop]:
            running.update(b"%d," % token)
            chain.append(running.digest())
        hashes = np.frombuffer(b"".join(chain), np.uint8).reshape(stop, 32)
        for number, rank in enumerate(self.ranks):
            for name, tensor in rank.tensors.items():
                group, kind = rank.groups[name], self._kinds[name]
                size = cache.coordinator.single_type_managers[group].block_size
                if kind == "mamba":
                    was_right = _advance_state(tensor, tables[group], size, hashes ^ number, start)
                    if self.checks_bytes and not was_right:
                        raise WrongBytes(f"{request.request_id} read a wrong state in {name}")
                    continue
                first = _first_visible(kind, start)
                positions = np.arange(first, stop)
                slots = np.array(tables[group])[positions // size] * size + positions % size
                kv = tensor.view(torch.uint8).numpy().swapaxes(1, 2)
                pages, rows = divmod(slots, kv.shape[1])
                is_shared = kind in ("mla", "indexer")
                tag = 16 * list(self._kinds).index(name) + (0 if is_shared else 2 * number)
                heads = (tag + np.arange(kv.shape[2], dtype=np.uint8))[:, None]
                right = hashes[first:, None, : kv.shape[3]] ^ heads
                new = positions >= start
                kv[pages[new], rows[new]] = right[new]
                if self.checks_bytes and not np.array_equal(kv[pages, rows], right):
                    raise WrongBytes(f"{request.request_id} read wrong KV in {name}")
        if stop < request.num_tokens:
            return []
        job.tokens[stop : stop + 1] = [int.from_bytes(chain[-1][:4]) % 1000]
        return [job.tokens[stop]]


def _advance_state(tensor, table, size, hashes, start):
    """The state after a token is that token's hash, and lies in the page of that token's block."""
    states = tensor.view(torch.uint8).numpy()[:, 0, 0]
    was_right = not start or (states[table[(start - 1) // size], :32] == hashes[start - 1]).all()
    states[table[(len(hashes) - 1) // size], :32] = hashes[-1]
    return was_right


def _first_visible(kind, position):
    if kind.endswith("window"):
        return max(0, position - toy_configs.WINDOW + 1)
    return position // toy_configs.CHUNK * toy_configs.CHUNK if kind == "chunk" else 0


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(1000, size=length).tolist()
