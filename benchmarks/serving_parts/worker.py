"""What the benchmark does inside vLLM's worker, between two steps. The worker's thread."""

import os
from typing import Any

import torch


class BenchmarkWorker:
    """vLLM mixes this into its worker class, and `Engine` calls its methods by name."""

    def randomise_weights(self) -> None:
        """vLLM's dummy weights are so close to zero that an answer hardly depends on the KV."""
        torch.manual_seed(0)
        for name, weight in self.get_model().named_parameters():
            if not weight.is_floating_point() or weight.element_size() < 2:
                continue
            if weight.ndim > 1:
                weight.data.normal_(std=0.02)
            else:
                weight.data.fill_(0 if name.endswith("bias") else 1)

    def start_counting(self) -> None:
        """vLLM counts a token as cached even if its load fails, so the steps are counted here."""
        self._steps = self._computed_tokens = 0
        execute = self.execute_model

        def count_and_execute(step: Any) -> Any:
            self._steps += 1
            self._computed_tokens += step.total_num_scheduled_tokens
            return execute(step)

        self.execute_model = count_and_execute

    def process_id(self) -> int:
        return os.getpid()

    def steps_taken(self) -> int:
        return self._steps

    def tokens_computed(self) -> int:
        return self._computed_tokens

    def negate_embeddings(self) -> None:
        """Tokens get wrong KV until a second call, which restores every bit of the weights."""
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        layers = self.get_model().modules()
        next(each for each in layers if type(each) is VocabParallelEmbedding).weight.data.neg_()

    def zero_pages(self) -> None:
        """A freed page keeps its KV, so a load that copied nothing could otherwise look right."""
        self._synchronize()
        with torch.inference_mode():
            for layer in self.model_runner.kv_caches:
                layer.zero_()
        self._synchronize()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
