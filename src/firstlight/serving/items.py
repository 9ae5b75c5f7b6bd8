"""Look an item up, hide it, or restore it."""

from starlette.exceptions import HTTPException

from firstlight.funnel.bandit import posterior
from firstlight.funnel.rules import stage
from firstlight.schema import moment
from firstlight.serving.bodies import ItemStatus
from firstlight.serving.worker import Worker


def item_status(worker: Worker, item_id: str) -> ItemStatus:
    follower = worker.follower
    worker.decisions.flush()
    follower.catch_up()
    with follower.lock:
        if (row := follower.state.row(item_id)) is None:
            raise HTTPException(404, f"There is no item {item_id!r}.")
        item, funnel = follower.state.table[[row]], follower.engine.funnel
    alpha, beta = (float(values[0]) for values in posterior(item, funnel.prior))
    return ItemStatus.model_validate(
        {
            "item_id": item_id,
            "stage": stage(item, funnel.policy, worker.clock()),
            "impressions": item["impressions"].item(),
            "positives": item["positives"].item(),
            "published_at": moment(item["published"].item()),
            "posterior": {"alpha": alpha, "beta": beta, "mean": alpha / (alpha + beta)},
        }
    )


def set_hidden(worker: Worker, item_id: str, hidden: bool) -> None:
    """This holds for an item that has not arrived yet too, so a takedown cannot lose a race with its upload."""
    worker.records.log.control("hidden", {item_id: hidden or None})
    worker.follower.catch_up()
