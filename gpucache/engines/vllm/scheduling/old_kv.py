"""Tracks what vLLM still holds of earlier weights. No I/O. The scheduler's thread runs it."""

from gpucache.engines.vllm.scheduling.request_state import RequestState


class OldKv:
    """Says which requests may build on KV or embeddings of earlier weights, and must not be saved.

    Only the scheduler's thread calls it. In doubt, a request counts as such, which costs a miss.
    """

    def __init__(self, *, has_other_connectors: bool) -> None:
        self._has_other_connectors = has_other_connectors
        # Each pair says whether a place may hold anything, and anything of earlier weights.
        self._pages_have_any = self.pages_have_old = False
        self._others_have_any = self._others_have_old = False
        self._encoder_has_any = self._encoder_has_old = False

    def on_admitted(self, state: RequestState) -> None:
        self._pages_have_any, self._others_have_any = True, self._has_other_connectors
        self._encoder_has_any |= bool(state.request.mm_features)

    def on_new_weights(self) -> None:
        self._others_have_old, self._encoder_has_old = self._others_have_any, self._encoder_has_any
        # What another connector loads goes into vLLM's pages and its prefix cache.
        self.pages_have_old = self._pages_have_any or self._others_have_old

    def on_pages_emptied(self) -> None:
        self._pages_have_any, self.pages_have_old = False, self._others_have_old

    def on_connectors_reset(self) -> None:
        if not self._pages_have_any:  # Otherwise vLLM's own reset has failed.
            self._others_have_any = self._others_have_old = self.pages_have_old = False

    def take_old_embeddings(self) -> bool:
        """Whether the caller must empty vLLM's encoder cache now, while no request uses it."""
        if not self._encoder_has_old or self._pages_have_any:
            return False
        self._encoder_has_any = self._encoder_has_old = False
        return True

    def is_under(self, state: RequestState) -> bool:
        """Call this for the first step that vLLM plans for the request."""
        request = state.request
        has_others_kv = request.num_computed_tokens > state.loaded_head_tokens
        return bool(
            (self.pages_have_old and has_others_kv)
            or (self._encoder_has_old and request.mm_features)
        )
