"""A caller's own ranker, over HTTP."""

import asyncio

import httpx
import numpy as np
from pydantic import BaseModel, FiniteFloat

from firstlight.schema import Array


class _Answer(BaseModel):
    scores: list[FiniteFloat]


class OwnRanker:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._timeout_s = url, timeout_s
        self._client = httpx.AsyncClient(timeout=None, trust_env=False)

    async def score(self, request_id: str, user_id: str, item_ids: list[str]) -> Array:
        # httpx times each read separately, so a slow trickle would outlast its own time-out.
        async with asyncio.timeout(self._timeout_s):
            body = {"request_id": request_id, "user_id": user_id, "item_ids": item_ids}
            response = await self._client.post(self._url, json=body)
        scores = _Answer.model_validate_json(response.raise_for_status().content).scores
        if len(scores) != len(item_ids):
            raise ValueError(f"the ranker gave {len(scores)} scores for {len(item_ids)} items")
        return np.array(scores)
