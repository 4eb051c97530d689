"""What the benchmark does inside vLLM's worker, between two steps. The worker's thread."""

import mmap
import os
from typing import Any

# The worker and `Engine` share these numbers in a file. A call to a worker could change the
# weights, so the connector would name them again after each one, inside the time that is measured.
STEPS, COMPUTED_TOKENS, NEGATES = BOARD = range(3)


def open_board(path: str) -> memoryview:
    with open(path, "r+b") as file:
        file.truncate(8 * len(BOARD))
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


class BenchmarkWorker:
    """vLLM mixes this into its worker class, and `Engine` calls its methods by name."""

    def randomise_weights(self) -> None:
        """vLLM's dummy weights are so close to zero that an answer hardly depends on the KV."""
        import torch

        torch.manual_seed(0)
        for name, weight in self.get_model().named_parameters():
            if not weight.is_floating_point() or weight.element_size() < 2:
                continue
            if weight.ndim > 1:
                weight.data.normal_(std=0.02)
            else:
                weight.data.fill_(0 if name.endswith("bias") else 1)

    def start_counting(self, board_path: str) -> int:
        """vLLM counts a token as cached even if its load fails, so the steps are counted here.

        Returns the process's id.
        """
        board, execute, is_negated = open_board(board_path), self.execute_model, False

        def count_and_execute(step: Any) -> Any:
            nonlocal is_negated
            if board[NEGATES] != is_negated:
                is_negated = not is_negated
                self._negate_embeddings()
            board[STEPS] += 1
            board[COMPUTED_TOKENS] += step.total_num_scheduled_tokens
            return execute(step)

        self.execute_model = count_and_execute
        return os.getpid()

    def _negate_embeddings(self) -> None:
        """Tokens get wrong KV until a second call, which restores every bit of the weights."""
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        layers = self.get_model().modules()
        next(each for each in layers if type(each) is VocabParallelEmbedding).weight.data.neg_()

    def zero_pages(self) -> None:
        """A freed page keeps its KV, so a load that copied nothing could otherwise look right."""
        import torch

        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        with torch.inference_mode():
            for layer in self.model_runner.kv_caches:
                layer.zero_()
        synchronize()
