"""A serving engine's rank sends its share to the same rank of an engine that lacks it, while it decodes."""

from __future__ import annotations

import secrets
from typing import Any

from rollout.common.threads import spawn
from rollout.errors import SyncError
from rollout.sync import staging
from rollout.sync.outbox import Outbox
from rollout.sync.placement import Placement
from rollout.sync.route import Holding, plan_route
from rollout.sync.transports.hub import Hub
from rollout.sync.transports.monitor import Order
from rollout.sync.transports.sender import Sender

_BORROWER = "the borrower"


def lend(
    placement: Placement, key: str, name: str, host: str, bucket_bytes: int, timeout_s: float
) -> dict[str, Any]:
    """Start to offer the placement as the direct push `key`, and return the invitation.

    It uses gloo, so it makes no communicator beside the engine's own. A sync may change the weights under it,
    which the borrower's checksums then show.
    """
    if placement.sums is None:
        raise SyncError("it holds no pushed weights", "restore", name)
    hub = Hub(host)
    sender = Sender(hub.address, 0, 1, staging.HOST, timeout_s, name)
    invitation = sender.invite(_BORROWER, [_BORROWER], "gloo", key)

    def send() -> None:
        shares, rank = placement.shares, placement.rank
        needs = zip(placement.needs, placement.parts, strict=True)
        held = [
            (Holding(need.tensor, need.rect), part) for need, part in needs if need.tensor in placement.pushed
        ]
        holdings = [holding for holding, _ in held]
        try:
            route = plan_route(shares, [holdings], bucket_bytes, only=rank)
            order = Order(key, "direct", f"schedule/{secrets.token_hex(8)}")
            sender.store.set(order.schedule, route.receivers[0].encode())
            outbox = Outbox(shares, route, 0, holdings, staging.HOST, shadowed=False)
            outbox.begin(part.read() for _, part in held)
            sender.connect([_BORROWER], dict)
            with staging.beside_decoding(placement.device):
                sender.send([_BORROWER], [order], outbox.schedule.sizes, outbox.round, dict)
        finally:
            sender.drop([_BORROWER])
            hub.close()

    placement.loans = [loan for loan in placement.loans if not loan.done()] + [spawn("lend", send)]
    return invitation
