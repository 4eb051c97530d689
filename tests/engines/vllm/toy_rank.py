"""One rank of the toy engine: it calls vLLM's connector hooks as the GPU's model runner does."""

import pickle

import torch
from toy_configs import IS_0_32, VERSION
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache


class ToyWorker:
    """Stands in for vLLM's worker. The model's one weight decides all of the toy's KV."""

    def __init__(self, config, weights):
        self.vllm_config, self.model = config, torch.nn.Module()
        self.model.register_buffer("weight", torch.tensor(weights))

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def reload_weights(self, weights):
        self.model.weight.fill_(weights)

    def add_lora(self, lora_request): ...

    def check_health(self): ...


class ToyRank:
    """A worker's KV tensors and its connector. `hooks` is vLLM's own caller of the connector."""

    def __init__(self, config, plan, layout, kernel_tokens, weights):
        self.worker = ToyWorker(config, weights)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
        sizes = kernel_tokens and [kernel_tokens] * len(plan.kv_cache_groups)
        self.tensors = allocate_kv_cache(plan, torch.device("cpu"), KVCacheLayout[layout], sizes)
        self.groups = {n: i for i, g in enumerate(plan.kv_cache_groups) for n in g.layer_names}
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        if VERSION >= (0, 36):
            self.hooks = ActiveKVConnector(config, plan, self.tensors, output_copy_stream=None)
        else:
            self.hooks = ActiveKVConnector(config, self.tensors)
        kv_transfer_state._KV_CONNECTOR_AGENT = None

    def run_without_forward(self, step):
        """Returns a function that gives the step's output."""
        self._prepare(step)
        output = sent(self.hooks.no_forward(step))
        return lambda: output

    def before_forward(self, step):
        self._prepare(step)
        self.hooks.pre_forward(step)

    def after_forward(self, step, sampled):
        """Returns a function that gives the step's output, for when a GPU would have ended it.

        If the connector can be polled, vLLM holds its results back until that function is called.
        """
        self.hooks.finish_forward()
        ids = list(step.num_scheduled_tokens)
        places = {"req_id_to_index": {each: index for index, each in enumerate(ids)}}
        output = ModelRunnerOutput(
            req_ids=ids, sampled_token_ids=sampled, **(places if IS_0_32 else {})
        )
        add_held_results = None if IS_0_32 else self.hooks.transfer_results_taker()
        output.kv_connector_output = self.hooks.post_forward(step.finished_req_ids)

        def get_output():
            if add_held_results:
                add_held_results(output)
            return sent(output)

        return get_output

    def poll(self):
        """Asks the connector for results if vLLM wants that, as a worker between two steps does."""
        if not IS_0_32 and self.hooks.next_poll_time() is not None:
            self.hooks.poll()

    def _prepare(self, step):
        if VERSION >= (0, 36):  # In earlier versions, `pre_forward` does it.
            self.hooks.handle_preemptions(step)
        for tensor in self.tensors.values():
            tensor.view(torch.uint8)[step.new_block_ids_to_zero or []] = 0


def sent(message):
    """The copy that another process would receive."""
    return pickle.loads(pickle.dumps(message))
