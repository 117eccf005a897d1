"""The routes that open, label, export and close sessions, for agents that have no Python of ours."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from rollout.client.agent_run import as_rewards
from rollout.gateway.errors import HttpError
from rollout.gateway.session import Session
from rollout.sampling import Sampling
from rollout.storage import as_json, save_trajectories
from rollout.types import Trajectory

_FORMAT = 1
_MOST_METADATA_BYTES = 1 << 20


class _Opening(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `POST /sessions`, which has the keywords of `Gateway.session`."""

    prompt_index: int = 0
    sample_index: int = 0
    metadata: dict[str, Any] | None = None
    sampling: dict[str, Any] | None = None
    history: str | None = None
    priority: int = 0


class _Labels(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `PATCH /sessions/ID`."""

    reward: Any = msgspec.UNSET
    turn_reward: float | None = None
    metadata: dict[str, Any] | None = None


def open_session(session: Callable[..., Session], body: dict[str, Any], name: str | None = None) -> Session:
    asked = convert(body, _Opening)
    _check_size(asked.metadata)
    return session(name, **msgspec.structs.asdict(asked) | {"sampling": Sampling(**asked.sampling or {})})


def label(session: Session, body: dict[str, Any]) -> dict[str, Any]:
    """Metadata is added to what is there."""
    asked = convert(body, _Labels)
    rewards = session.rewards if asked.reward is msgspec.UNSET else as_rewards(asked.reward)
    _check_size(metadata := session.metadata | (asked.metadata or {}))
    if asked.turn_reward is not None:
        session.reward_turn(asked.turn_reward)
    session.reward, session.metadata = rewards or None, metadata
    return describe(session)


def describe(session: Session) -> dict[str, Any]:
    counts = {"turns": session._tree.turns, "tokens": session._tree.tokens, "forks": session.forks}
    metadata = {str(key): as_json(value) for key, value in session.metadata.items()}
    error = session.error
    reward, rewards = (session.reward, session.rewards) if error is None else (None, {})
    outcome = {"reward": reward, "rewards": rewards, "error": error, "metadata": metadata}
    return {"id": session.id, "run_id": session.run_id, "model": session.model} | outcome | counts


def export_json(session: Session) -> bytes:
    rows = list(map(_row, session.trajectories()))
    return msgspec.json.encode({"format_version": _FORMAT} | describe(session) | {"trajectories": rows})


def export_parquet(session: Session) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save_trajectories(path := Path(folder, "session.parquet"), session.trajectories())
        return path.read_bytes()


def _row(trajectory: Trajectory) -> dict[str, Any]:
    row = {field.name: getattr(trajectory, field.name) for field in dataclasses.fields(trajectory)}
    row["sampling"] = trajectory.sampling.model_dump(exclude_unset=True)
    row["turns"] = [
        turn._asdict() | {"sampling": turn.sampling.model_dump(exclude_unset=True)}
        for turn in trajectory.turns
    ]
    row["resumes"] = [resume._asdict() for resume in trajectory.resumes]
    row["kept_kv"] = [kept._asdict() for kept in trajectory.kept_kv]
    row["kept_ids"] = list(map(list, trajectory.kept_ids))
    row["routed_experts"] = None if trajectory.routed_experts is None else trajectory.routed_experts.tolist()
    row["rerouted"] = [each._asdict() | {"experts": each.experts.tolist()} for each in trajectory.rerouted]
    row["images"] = [vars(image) | {"settings": json.loads(image.settings)} for image in trajectory.images]
    return row | {"metadata": {str(key): as_json(value) for key, value in trajectory.metadata.items()}}


def _check_size(metadata: Any) -> None:
    if len(json.dumps(as_json(metadata))) > _MOST_METADATA_BYTES:
        raise HttpError(
            413, f"a session's `metadata` can have at most {_MOST_METADATA_BYTES:,} bytes", "metadata"
        )


def convert(body: dict[str, Any], kind: Any) -> Any:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise HttpError(400, str(error)) from None
