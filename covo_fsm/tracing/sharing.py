"""Making masked pieces, with as little work as possible for what has been seen before."""

from collections.abc import Sequence
from functools import lru_cache

from attrs import evolve

from covo_fsm import Flow, Message, ModelRequest, Spend
from covo_fsm._support.json import dumps, loads
from covo_fsm.tracing.masking import Masker
from covo_fsm.tracing.notes import WITH_SCHEMAS, message_data, part_of
from covo_fsm.tracing.pieces import Piece, branch, grown, leaf, of_text

REMEMBERED_TEXTS = 64


class Sharing:
    """One for a tracer. Any thread may use it.

    Attributes:
        masked: The piece of some JSON text, such as that of a system prompt or of `state`.
        memory: The same for the rules' memory.
        flow: The piece of a flow's edges.
    """

    def __init__(self, mask: Masker) -> None:
        self._mask = mask
        self.masked = lru_cache(REMEMBERED_TEXTS)(lambda text: of_text(dumps(mask(loads(text)))))
        self._schemas = lru_cache(REMEMBERED_TEXTS)(
            lambda text: of_text(dumps(mask.schemas(loads(text))))
        )
        self.memory = lru_cache(REMEMBERED_TEXTS)(lambda text: _of_memory(text, mask))
        self.flow = lru_cache(REMEMBERED_TEXTS)(_of_flow)
        self._name = lru_cache(REMEMBERED_TEXTS)(mask.__call__)
        self._latest: dict[str, tuple[object, Piece]] = {}

    def part(self, request: ModelRequest, name: str) -> Piece:
        """The piece of one of a request's `PARTS`. Mostly it is that of the run before."""
        value, latest = getattr(request, name), self._latest.get(name)
        if latest is None or latest[0] != value:
            masked = self._schemas if name in WITH_SCHEMAS else self.masked
            latest = self._latest[name] = value, masked(dumps(part_of(request, name)))
        return latest[1]

    def spend(self, spend: Spend) -> Spend:
        """With its names masked."""
        model, host = self._name(spend.model), self._name(spend.host)
        is_same = (model, host) == (spend.model, spend.host)
        return spend if is_same else evolve(spend, model=model, host=host)

    def leaves(self, messages: Sequence[Message]) -> list[Piece]:
        """Each message's piece, which stays with the message."""
        key = self._mask.key
        new = [(each, message_data(each)) for each in messages if key not in each.encoded]
        self._mask.in_place([(data, None) for _, data in new])
        for message, data in new:
            message.encoded[key] = leaf(dumps(data))
        return [each.encoded[key] for each in messages]

    def messages(self, messages: tuple[Message, ...], kind: str) -> Piece:
        """The piece of a list. Its first message remembers it, so a longer one costs its news."""
        memo, key = messages[0].encoded if messages else {}, f"{self._mask.key} {kind}"
        rest, loose = memo.get(key, ((), ()))
        if not loose or messages[1 : len(rest) + 1] != rest:
            loose = grown((), self.leaves(messages))
        else:
            loose = grown(loose, self.leaves(messages[len(rest) + 1 :]))
        memo[key] = messages[1:], loose
        return branch(loose)


def _of_memory(text: bytes, mask: Masker) -> Piece:
    """Only the calls that a `where` keeps are masked. The rest is names, hashes and counts."""
    memory = loads(text)
    kept = (call for values in memory.values() for call in values.values())
    calls = [call for call in kept if isinstance(call, dict)]
    mask.in_place([(call, key) for call in calls for key in ("arguments", "result") if key in call])
    return of_text(dumps(memory))


def _of_flow(flow: Flow) -> Piece:
    leaving = (each for stage in flow.graph.leaving.values() for each in stage.values())
    edges = [edge for each in leaving for edge in each]
    drawn = [(edge.source, edge.trigger, edge.dest) for edge in edges]
    drawn += [(e.source, f"{e.trigger}?", e.unknown) for e in edges if e.unknown in flow.stages]
    return of_text(dumps(list(dict.fromkeys(drawn))))
